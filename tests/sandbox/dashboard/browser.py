"""Chromium, logged in to a sandbox's Horizon. NVLINK_SCREENSHOTS names a folder for pictures."""

import importlib.util
import os
import pathlib
import shutil

PROJECT, FLEET = "/project/gpus/", "/admin/gpu_fleet/"
TIMEOUT_MS = 180_000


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
            base_url=state.url(horizon), viewport={"width": 1400, "height": 900}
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
        for name, value in fields.items():
            field = self.page.locator(f".modal #id_{name}")
            if field.evaluate("field => field.tagName") == "SELECT":
                field.select_option(label=value)
            else:
                field.fill(str(value))
        return self.page.locator(".modal input[type=submit]")

    def refusal(self, button):
        button.click()
        return self.page.locator(".modal .alert-danger").inner_text()

    def search(self, text):
        self.page.fill(".table_search input[type=text]", text)
        self.submit(self.page.locator(".table_search button[type=submit]"))

    @property
    def notes(self):
        return self.page.locator(".nvlink-note").all_inner_texts()

    @property
    def messages(self):
        return " ".join(self.page.locator(".messages").text_content().split())

    def photograph(self, name):
        if folder := os.environ.get("NVLINK_SCREENSHOTS"):
            self.page.screenshot(path=pathlib.Path(folder, f"{name}.png"), animations="disabled")
