"""Chromium, logged in to a sandbox's Horizon. NVLINK_SCREENSHOTS names a folder for pictures."""

import importlib.util
import os
import pathlib
import re
import shutil

PROJECT, FLEET = "/project/gpus/", "/admin/gpu_fleet/"
TIMEOUT_MS = int(os.environ.get("NVLINK_BROWSER_TIMEOUT_S", 180)) * 1000


def what_is_missing():
    modules = ("openstack_dashboard", "neutron", "playwright")
    missing = [name for name in modules if importlib.util.find_spec(name) is None]
    return missing + ["chromium"] * (shutil.which("chromium") is None)


def launch(add_cleanup):
    from playwright import sync_api

    driver = sync_api.sync_playwright().start()
    add_cleanup(driver.stop)
    chromium = driver.chromium.launch(executable_path=shutil.which("chromium"))
    add_cleanup(chromium.close)
    return chromium


class Visitor:
    def __init__(self, chromium, sandbox, user, horizon="horizon"):
        state = sandbox.state
        self.context = chromium.new_context(
            base_url=state.url(horizon), viewport={"width": 1280, "height": 800}
        )
        self.page = self.context.new_page()
        self.page.set_default_timeout(TIMEOUT_MS)
        self.script_errors = []
        self.page.on("pageerror", self.script_errors.append)
        self.page.goto(f"/auth/login/?next={PROJECT}")
        self.page.fill("#id_username", user)
        self.page.fill("#id_password", state.passwords[user])
        self.submit(self.page.locator("#loginBtn"))

    def open(self, path):
        response = self.page.goto(path)
        assert response.status == 200, f"{path} answered {response.status}"
        return self

    def submit(self, button):
        """Click, and wait for the next page."""
        with self.page.expect_navigation():
            button.click()

    def change_settings(self, time_zone="UTC", page_size=20):
        self.open("/settings/")
        self.page.select_option("#id_timezone", time_zone)
        self.page.fill("#id_pagesize", str(page_size))
        self.submit(self.page.locator("#content_body input[type=submit]"))
        return self

    def rows(self, table):
        """Each row as a dict by its columns' headings."""
        return self.page.evaluate(
            """table => {
              const text = cell => cell.textContent.trim().replace(/\\s+/g, " ");
              const all = selector => [...document.querySelectorAll(`#${table} ${selector}`)];
              const headings = all("tr.table_column_header th").map(text);
              const named = row => [...row.cells].map((cell, n) => [headings[n], text(cell)]);
              return all("tbody tr:not(.empty)").map(row => Object.fromEntries(named(row)));
            }""",
            table,
        )

    def column(self, table, heading):
        return [row[heading] for row in self.rows(table)]

    def row(self, text):
        return self.page.locator("tbody tr", has_text=text).first

    def action(self, row, label):
        """A row's action, with its menu opened if that hides it."""
        found = self.row(row).locator("a, button").get_by_text(label, exact=True)
        if not found.is_visible():
            self.row(row).locator(".dropdown-toggle").click()
        return found

    def confirm(self, row, label):
        self._click_and_confirm(self.action(row, label))

    def confirm_for_all_rows(self, label):
        self.page.locator("thead .multi_select_column label").click()
        self._click_and_confirm(self.page.locator(".table_actions button", has_text=label))

    def _click_and_confirm(self, button):
        button.click()
        self.submit(self.page.locator(".modal .modal-footer a.btn-danger"))

    def fill(self, opener, **fields):
        """Open a dialog and fill it in. Gives its submit button."""
        opener.click()
        self.page.locator(".modal input[type=submit]").wait_for()
        return self.enter(**fields)

    def enter(self, **fields):
        for name, value in fields.items():
            field = self.page.locator(f".modal #id_{name}")
            if field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(label=value)
            elif value is True:
                self.page.locator(f".modal label[for=id_{name}]").first.click()
            else:
                field.fill(str(value))
        return self.page.locator(".modal input[type=submit]")

    def refusal(self, button):
        self.page.locator(".modal .alert-danger").evaluate_all("all => all.map(a => a.remove())")
        button.click()
        return self.page.locator(".modal .alert-danger").inner_text()

    def search(self, text):
        self.page.fill(".nvlink-search input[type=search]", text)
        self.submit(self.page.locator(".nvlink-search button"))

    def stop_following(self):
        """From now on, pages stay as they were drawn, as in the moment between two polls."""

        def drop_polls(route):
            headers = route.request.headers
            is_poll = "x-requested-with" in headers and route.request.url == self.page.url
            route.abort() if is_poll else route.continue_()

        self.page.route(re.compile(f"{PROJECT}|{FLEET}"), drop_polls)

    def choices(self, field):
        return self.page.locator(f".modal #id_{field} option").all_inner_texts()

    @property
    def width(self):
        return self.page.evaluate("document.documentElement.scrollWidth")

    @property
    def notes(self):
        return self.page.locator(".nvlink-note").all_inner_texts()

    @property
    def messages(self):
        return " ".join(self.page.locator(".messages").text_content().split())

    def photograph(self, name):
        if folder := os.environ.get("NVLINK_SCREENSHOTS"):
            path = pathlib.Path(folder, f"{name}.png")
            self.page.screenshot(path=path, animations="disabled", full_page=True)
