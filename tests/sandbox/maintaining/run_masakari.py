"""Usage: FOLDER LOGIN HOST. Run the workflow with which masakari-engine recovers a failed host."""

import json
import sys
import uuid


def main(folder, login, host):
    import eventlet

    eventlet.monkey_patch()
    import masakari.conf
    from keystonemiddleware import auth_token  # noqa: F401
    from masakari import context, objects

    login, conf = json.loads(login), masakari.conf.CONF
    with open(f"{folder}/masakari.conf", "w") as file:
        file.write(f"""
[DEFAULT]
wait_period_after_service_update = 1
nova_catalog_admin_info = compute:nova:publicURL
os_privileged_user_auth_url = {login["auth_url"]}
os_privileged_user_name = {login["username"]}
os_privileged_user_password = {login["password"]}
os_privileged_user_tenant = {login["project_name"]}
os_user_domain_name = Default
os_project_domain_name = Default
[keystone_authtoken]
auth_type = password
[database]
connection = sqlite:///{folder}/masakari.sqlite
[taskflow]
connection = memory://
""")
    conf([], project="masakari", default_config_files=[file.name])
    objects.register_all()

    from masakari.db.sqlalchemy import migration
    from masakari.engine.drivers.taskflow import driver

    migration.db_sync()
    driver.TaskFlowDriver().execute_host_failure(
        context.get_admin_context(), host, "auto", str(uuid.uuid4()), update_host_method=None
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
