"""Runs that log to the real trackers, offline. test_trackers.py starts this with MODEL DATA, in a network of its own.

It writes found.json, with what each tracker stored, as the packages' own readers give it.
"""

import contextlib
import io
import json
import shutil
import sys
from pathlib import Path

import skylift
from skylift.cli.main import run

OUT = Path("out")
FLAGS = ["--wandb", "kites", "--swanlab", "kites", "--mlflow", "kites"]


def own_metric(run, metrics):
    return {"pass@1": run.step / 4}


def failing(run, metrics):
    if run.step == 2:
        raise skylift.SkyliftError("the second step fails")


def command(*words):
    arguments = ["train", "--model", sys.argv[1], "--data", sys.argv[2], "--batch-size", "4", "--precision", "fp32"]
    return run([*arguments, "--output", str(OUT), *words])


def records(reader, record_type, file):
    reader.open(file)
    return [record_type.FromString(data) for data in iter(reader.scan, None)]


def in_wandb():
    from swanlab.converter.wb.wbdatastore import WBDataStoreReader  # wandb has no reader of its own in Python
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(OUT.glob("wandb/offline-run-*/*.wandb")):
        stored = records(WBDataStoreReader(), Record, file)
        start, points = next(x.run for x in stored if x.HasField("run")), []
        for history in (x.history for x in stored if x.HasField("history")):
            line = {x.key or x.nested_key[0]: json.loads(x.value_json) for x in history.item}
            points += [(line["_step"], name, x) for name, x in line.items() if name[0] != "_" and name != "step"]
        yield {
            "id": start.run_id,
            "names": [start.project, start.display_name],
            "batch_size": next(json.loads(x.value_json) for x in start.config.update if x.key == "batch_size"),
            "failed": any(x.exit.exit_code for x in stored),
            "points": points,
            "surveyed": any(x.HasField("environment") for x in stored),
        }


def in_swanlab():
    import yaml
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.proto.swanlab.run.v1.run_pb2 import RunState
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    for file in sorted(OUT.glob("swanlog/run-*/*.swanlab")):
        stored = records(DataStoreReader(), Record, file)
        start, scalars = stored[0].start, [x.scalar for x in stored if x.HasField("scalar")]
        yield {
            "id": start.id,
            "names": [start.project, start.name],
            "batch_size": yaml.safe_load((file.parent / "files/config.yaml").read_text())["batch_size"]["value"],
            "failed": any(x.finish.state == RunState.RUN_STATE_CRASHED for x in stored),
            "points": [(x.step, x.key, x.value.number) for x in scalars if not x.key.startswith("__swanlab__")],
        }


def in_mlflow():
    from mlflow import MlflowClient
    from mlflow.telemetry import get_telemetry_client

    client = MlflowClient()
    experiment = client.get_experiment_by_name("kites")
    for stored in client.search_runs([experiment.experiment_id], order_by=["start_time"]):
        history = (x for name in stored.data.metrics for x in client.get_metric_history(stored.info.run_id, name))
        yield {
            "id": stored.info.run_id,
            "names": [experiment.name, stored.info.run_name],
            "batch_size": int(stored.data.params["batch_size"]),
            "failed": {"FINISHED": False, "FAILED": True}[stored.info.status],
            "points": [(x.step, x.key, x.value) for x in history],
            "steps": [stored.data.params["steps"], stored.data.tags.get("steps")],
            "telemetry": get_telemetry_client() is not None,
        }


def everything():
    lines = [json.loads(line) for line in (OUT / "metrics.jsonl").read_text().splitlines()]
    return {"lines": lines, "wandb": list(in_wandb()), "swanlab": list(in_swanlab()), "mlflow": list(in_mlflow())}


def main():
    assert command("--steps", "2", *FLAGS) == 0
    config = skylift.Config(model=sys.argv[1], data=sys.argv[2], output=OUT, batch_size=4, precision="fp32", steps=3)
    trackers = [skylift.WandbCallback("kites"), skylift.SwanLabCallback("kites"), skylift.MLflowCallback("kites")]
    skylift.train(config, callbacks=[*trackers, own_metric])
    found = {"resumed": everything(), "refused": {}}
    shutil.rmtree(OUT)
    assert command("--steps", "2", "--callbacks", f"{__file__}:failing", *FLAGS) == 1
    found["repeated"] = everything()
    for name, project in (("wandb", "a/b"), ("swanlab", "a/b"), ("mlflow", "a" * 501)):
        with contextlib.redirect_stderr(io.StringIO()) as said:
            found["refused"][name] = command("--steps", "2", f"--{name}", project), said.getvalue()
    found["wandb_reports_errors"] = sys.modules["wandb"].env.error_reporting_enabled()
    Path("found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
