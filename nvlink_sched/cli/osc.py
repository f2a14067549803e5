"""What python-openstackclient asks of a plugin, for ``openstack nvlink ...``."""

from __future__ import annotations

import argparse
from typing import Any

API_NAME = "nvlink"
API_VERSION_OPTION = "os_nvlink_api_version"
DEFAULT_API_VERSION = "1"
API_VERSIONS = {"1": "openstack.connection.Connection"}


def make_client(instance: Any) -> Any:
    return instance.sdk_connection


def build_option_parser(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument(
        "--os-nvlink-api-version", default=DEFAULT_API_VERSION, help=argparse.SUPPRESS
    )
    return parser
