"""MariaDB and RabbitMQ, for the production shape."""

SERVICES = ("mariadb", "rabbitmq")
PORTS = SERVICES


def check_installed() -> None:
    raise NotImplementedError
