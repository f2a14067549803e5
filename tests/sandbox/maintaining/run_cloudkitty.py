"""Usage: FOLDER PROMETHEUS PROJECT START END. Collect and rate as cloudkitty-processor does."""

import datetime
import json
import pathlib
import sys

import sqlalchemy
from oslo_config import cfg

METRICS = pathlib.Path(__file__).parents[3] / "etc" / "cloudkitty" / "metrics.yml"


def main(folder, prometheus, project, *period):
    from cloudkitty import collector, dataframe
    from cloudkitty.rating import hash as hashmap
    from cloudkitty.rating.hash.db.sqlalchemy import models

    settings = pathlib.Path(folder, "cloudkitty.conf")
    settings.write_text(f"""
[collect]
collector = prometheus
metrics_conf = {METRICS}
[collector_prometheus]
prometheus_url = http://{prometheus}/api/v1
[database]
connection = sqlite:///{folder}/cloudkitty.sqlite
""")
    cfg.CONF([], project="cloudkitty", default_config_files=[str(settings)])
    prices = hashmap.HashMap.db_api
    # CloudKitty's migrations leave columns out on SQLite.
    models.Base.metadata.create_all(
        sqlalchemy.create_engine(f"sqlite:///{folder}/cloudkitty.sqlite")
    )
    field = prices.create_field(prices.create_service("gpu").service_id, "model")
    start, end = map(datetime.datetime.fromisoformat, period)
    prices.create_mapping(
        "2.50",
        "flat",
        value="h100",
        field_id=field.field_id,
        name="h100",
        created_by="",
        start=start,
    )

    frame = dataframe.DataFrame(start, end)
    source = collector.get_collector()
    (metric,) = source.conf
    name, points = source.retrieve(metric, start, end, project)
    frame.add_points(points, name)
    rating = hashmap.HashMap(project)
    rating.reload_config(start)
    found = [
        {
            "server": each.groupby["server_id"],
            "model": each.metadata["model"],
            "quantity": float(each.qty),
            "price": float(each.price),
        }
        for _, each in rating.process(frame).iterpoints()
    ]
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
