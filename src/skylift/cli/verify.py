"""`skylift verify`."""

import json
import os
from dataclasses import asdict

from skylift.cli.flags import Parser, at_least
from skylift.config.rules import check_encoding
from skylift.config.values import FIELDS
from skylift.console import printable, say
from skylift.engine import preflight
from skylift.errors import SkyliftError
from skylift.tools.verify.client import Server
from skylift.tools.verify.finding import Finding

_KEYS = ["model", "data.chat_template", "model_config", "precision", "device", "allow_pickle"]
_KEYS += ["data.files", "data.columns", "data.encoding", "data.thinking"]
_ROWS, _TOLERANCE, _LONG_PROMPT, _TIMEOUT = 4, 0.1, 256, 300


def _parser(summary: str) -> Parser:
    parser = Parser("verify", summary, _KEYS)
    parser.usage = "%(prog)s --model M --server http://HOST:PORT/v1 [--data F] [options]"
    parser.epilog = "--data adds prompts of your own. The exit status is 1 if the server differs."
    add = parser.add_argument
    add("--server", metavar="URL", help="The server's address, as OpenAI's client takes it.")
    add("--served-model-name", metavar="NAME", help="What the server calls the model, if it has several.")
    add("--api-key", default=os.environ.get("SKYLIFT_API_KEY", ""), metavar="KEY", help="Default: $SKYLIFT_API_KEY.")
    gap = f"The mean gap in log-probs to allow, in nats a token. Default: {_TOLERANCE}, which 8 bits meet."
    add("--tolerance", type=float, default=_TOLERANCE, metavar="X", help=gap)
    long = f"Tokens in the longest prompt. Raise it to test a long context. Default: {_LONG_PROMPT}."
    add("--long-prompt", type=at_least(1), default=_LONG_PROMPT, metavar="N", help=long)
    add("--limit", type=at_least(1, 10**4), metavar="N", help=f"Rows to take of each --data entry. Default: {_ROWS}.")
    seconds = f"Seconds for one request. Default: {_TIMEOUT}."
    add("--timeout", type=at_least(1, 10**6), default=_TIMEOUT, metavar="N", help=seconds)
    add("--json", action="store_true", help="Print the findings as JSON.")
    return parser


def main(arguments: list[str], summary: str) -> None:
    config, parsed = _parser(summary).read(arguments)
    config.refuse_changed([key for key in FIELDS if key not in _KEYS], "is not a YAML option of `skylift verify`")
    if not (config.model and parsed.server):
        raise SkyliftError("--model and --server are required.")
    if not parsed.tolerance > 0:
        raise SkyliftError(f"--tolerance must be above 0, not {parsed.tolerance}.")
    if config.precision == "fp8":
        raise SkyliftError("--precision fp8 is for training. Use bf16.")
    if not config.data.files:
        config.refuse_changed(["data.columns", "data.encoding"], "needs --data")
        if parsed.limit:
            raise SkyliftError("--limit has no effect here: it needs --data.")
    check_encoding(config.data.encoding)
    preflight.check_inputs(config)
    server = Server(parsed.server, parsed.api_key, parsed.served_model_name, parsed.timeout)
    say(f"Comparing {server.name} at {server.url} with {config.model}.")

    from skylift.tools.verify import checks
    from skylift.tools.verify.reference import Reference

    own, findings = checks.own_probes(config.data, parsed.limit or _ROWS), list[Finding]()
    for finding in checks.run(Reference(config), server, own, parsed.long_prompt, parsed.tolerance):
        findings.append(finding)
        if not parsed.json:
            print(printable(f"{finding.level:9}{finding.subject}: {finding.text}"), flush=True)
    causes = {x.cause: x.fix for x in findings if x.level == "differs"}
    if parsed.json:
        print(json.dumps({"version": 1, "causes": list(causes), "findings": list(map(asdict, findings))}, indent=2))
    else:
        print(
            printable("\n".join(f"Cause: {cause}. {fix}".rstrip() for cause, fix in causes.items()))
            or _verdict(findings)
        )
    if causes:
        raise SkyliftError(f"the server differs from the model: {', '.join(causes)}.")


def _verdict(findings: list[Finding]) -> str:
    exceptions = any(finding.level != "ok" for finding in findings)
    return f"The server behaves as the model was trained{', but for what is noted or skipped above' * exceptions}."
