"""`skylift mindspeed compare`. No log here is from a real run: the last test holds their form to MindSpeed's source."""

import ast
import io
import json
import os
import re
from pathlib import Path

import pytest

import harness
import tiny
from skylift.mindspeed import log

SCRIPT = """python preprocess_data.py --input absent.jsonl --output-prefix absent
torchrun --nproc_per_node 1 --nnodes 1 pretrain_gpt.py --load hf --save theirs --data-path text.jsonl --lr 1e-3 \\
    --train-iters 100 --global-batch-size 2 --seq-length 16 | tee log
"""
WARNING = " fix-router or fix-sub-seq-length is set, current loss is not reliable, only for test |"


def megatron_line(step, milliseconds, loss):
    return (
        f" [2026-08-21 18:04:19] iteration {step:8}/     100 | consumed samples: {2 * step:12} |"
        f" elapsed time per iteration (ms): {milliseconds:.1f} | throughput per GPU (TFLOP/s/GPU): 151.2 |"
        " core attn ratio (%): 50.0 | learning rate: 1.000000E-03 | global batch size:     2 |"
        + f" lm loss: {loss or 0:E} |"
        * bool(loss)
        + " load_balancing_loss: 1.500000E+00 | loss scale: 1.0 | grad norm: 3.250 |"
        " number of skipped iterations:   0 | number of nan iterations:   0 |"
    )


def fsdp2_line(step, milliseconds, loss):
    return (
        f" iteration {step:8}/     100 | consumed samples: {2 * step:10} | consumed tokens: {32 * step:10} |"
        f" elapsed time per iteration (ms): {milliseconds:.2f} | tokens/s: 128.00 | mfu: 41.50 |"
        f" learning rate: 1.000000E-03 | global batch size:     2 | lm loss: {loss:E} | mtp loss: 0.000000E+00 |"
        " grad norm: 3.250 |"
    )


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("launch.sh").write_text(SCRIPT)


def write_log(*lines):
    Path("log").write_text("".join(megatron_line(*line) + "\n" for line in lines))


def write_run(seconds, losses, tokens=32, options="method: pretrain, batch_size: 2"):
    Path("run").mkdir()
    Path("run/config.yaml").write_text(f"{{{options}, max_length: 16, precision: fp32}}")
    rows = [{"seconds": time, "loss": loss, "tokens": tokens} for time, loss in zip(seconds, losses, strict=True)]
    Path("run/metrics.jsonl").write_text("".join(json.dumps({"step": n} | x) + "\n" for n, x in enumerate(rows, 1)))


def table(printed):
    return {row[0]: row[1:] for line in printed.splitlines() if len(row := re.split(r"  +", line)) == 4}


@pytest.mark.parametrize("line", [megatron_line, fsdp2_line])
def test_a_log_is_read_through_noise_restarts_and_a_cut_line(line):
    lines = [line(1, 9000, 12.5), line(2, 900, 11), line(3, 900, 10), " validation loss at iteration 3 | lm loss: 1 |"]
    lines += [f"[rank7]: {line(2, 250.5, 0.0625)}", line(3, 250, 10).partition("0 | l")[0][:110]]
    steps = [(x.step, x.seconds, x.batch_size, x.loss) for x in log.read(lines, "log")]
    assert steps == [(1, 9.0, 2, 12.5), (2, 0.2505, 2, 0.0625)]


def test_skylifts_steps_are_averaged_as_the_logs_are_and_the_warm_up_is_left_out(cli):
    write_log((2, 60000, 8.0), (4, 400, 6.0), (6, 500, None), (8, 800, 3.0), (10, 1, 1.0))
    write_run([90, 1, 0.1, 0.3, 0.2, 0.3, 1, 2, 7], [9, 8, 7, 6, 5, 4, 3, 2, 1])
    status, printed, errors = cli("mindspeed", "compare", "launch.sh", "log", "--run", "run")
    assert status == 0, errors
    assert table(printed) == {
        "": ["MindSpeed", "Skylift", "Skylift's"],
        "seconds a step": ["0.500", "0.250", "0.50x"],
        "tokens a second": ["64", "128", "2.00x"],
        "loss at step 2": ["8.0000", "8.5000", "+0.5000"],
        "loss at step 4": ["6.0000", "6.5000", "+0.5000"],
        "loss at step 6": ["nan", "4.5000", "+nan"],
        "loss at step 8": ["3.0000", "2.5000", "-0.5000"],
    }
    assert "The work" not in printed
    loss_chart = Path("run/comparison.html").read_text().split("<figure>")[1]
    assert re.findall(r"step \d: ([\d.]+)", loss_chart) == ["8", "6", "3", "8.5", "6.5", "4.5", "2.5"]


def test_a_run_that_did_other_work_is_pointed_out(cli):
    Path("log").write_text("".join(megatron_line(step, 500, 5) + WARNING + "\n" for step in (1, 2)))
    write_run([1, 1], [5, 5], tokens=64, options="method: pretrain, batch_size: 4")
    printed = cli("mindspeed", "compare", "launch.sh", "log", "--run", "run")[1]
    assert table(printed)["tokens a second"] == ["64", "64", "1.00x"]
    for words in ("2 samples there, and 4 here", "only MindSpeed ran with --fix-router", "losses mean nothing"):
        assert words in printed


def test_one_command_reads_the_pipe_and_trains_as_far_as_the_log_goes(cli, monkeypatch):
    tiny.save(Path("hf"), "llama")
    tiny.write_rows(Path("text.jsonl"), [{"text": "the red kite over nine quiet hills"}] * 9)
    write_log((1, 9000, 5.5), (2, 250, 5.25), (3, 250, 5.0))
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(Path("log").read_bytes())))
    status, printed, errors = cli("mindspeed", "compare", "launch.sh", "-", "--device", "cpu")
    assert status == 0, errors
    lines, folder = harness.metrics("skylift-compare/launch"), Path("skylift-compare/launch")
    assert harness.column(lines, "lr") == pytest.approx([1e-3, 0.99e-3, 0.98e-3], rel=1e-3)  # a decay over 100 steps
    assert table(printed)["loss at step 3"][:2] == ["5.0000", f"{lines[2]['loss']:.4f}"]
    assert table(printed)["tokens a second"][0] == "128"
    assert (folder / "mindspeed.log").read_text() == Path("log").read_text()
    assert not Path("theirs").exists()


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        (SCRIPT, "", "takes a launch script and MindSpeed's log"),
        (SCRIPT, "absent", "absent"),
        (SCRIPT, "launch.sh", "has 0 of MindSpeed's `iteration` lines"),
        (SCRIPT, "log --run run", "must share the steps of two lines"),
        (SCRIPT, "log --run run --lr 1", "--run trains nothing"),
        (SCRIPT, "log --moe-comm-aux-loss-coeff 1", "Skylift has no such loss"),
        (SCRIPT * 2, "log", "has 2 commands"),
        (SCRIPT.replace("nnodes 1", "nnodes 4"), "log", "give that run to --run"),
    ],
    ids=["no log", "absent", "no lines", "other steps", "flag with run", "refused", "two commands", "four machines"],
)
def test_what_cannot_be_compared_is_an_error(script, words, message, cli):
    Path("launch.sh").write_text(script)
    write_log((50, 100, 5), (51, 100, 5))
    write_run([1, 1], [5, 5])
    status, printed, errors = cli("mindspeed", "compare", "launch.sh", *words.split())
    assert (status, printed) == (1, "")
    assert message in errors


def template(node):
    """The format string of a literal, of a call of its `format`, or of an f-string."""
    if isinstance(node, ast.Call):
        return template(node.func.value)
    if isinstance(node, ast.FormattedValue):
        return f"{{:{template(node.format_spec) if node.format_spec else ''}}}"
    return "".join(map(template, node.values)) if isinstance(node, ast.JoinedStr) else node.value


@pytest.mark.skipif("MINDSPEED_LLM" not in os.environ, reason="needs MINDSPEED_LLM, a checkout of MindSpeed-LLM")
def test_the_lines_of_these_tests_are_those_of_mindspeeds_format_strings():
    def nodes(file):
        return list(ast.walk(ast.parse(Path(os.environ["MINDSPEED_LLM"], "mindspeed_llm", file).read_text())))

    statements = [x for x in nodes("training/training.py") if re.match(r"log_string \+?= ", ast.unparse(x)[:20])]
    parts = [template(x.value) for x in sorted(statements, key=lambda x: x.lineno)]
    whole = "".join(x for x in parts if not re.search("skipped samples|decoupled|num zeros|params norm", x))
    whole = whole.replace(" {}: {:.6E} |", " {}: {:.6E} |" * 2)  # it is in a loop over the losses
    values = ["2026-08-21 18:04:19", 3, 100, 6, 250.5, 151.2, 50, 1e-3, 2, "lm loss", 5.25, "load_balancing_loss", 1.5]
    assert whole.format(*values, 1, 3.25, 0, 0) == megatron_line(3, 250.5, 5.25) + WARNING

    dicts = (x for x in nodes("fsdp2/utils/train_monitor.py") if isinstance(x, ast.Dict))
    named = ast.literal_eval(next(x for x in dicts if "elapsed time per" in ast.unparse(x)))
    whole = "".join(named[key] for key in ("base", "throughput", "optimizer", "grad_norm"))
    assert whole.format(3, 100, 6, 96, 250.5, 128, 41.5, 1e-3, 2, 5.25, 0, 3.25) == fsdp2_line(3, 250.5, 5.25)
