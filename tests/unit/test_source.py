"""What the architecture promises of the source."""

import ast
import re
from pathlib import Path

import skylift

PACKAGE = Path(skylift.__file__).parent
NAMES = re.compile(r"(?i)(?<![a-z])(cuda|npu|gpu|nvidia|ascend|atlas|nccl|hccl|gloo|[ah][12]00)s?(?![a-z])")


def words_in_code(file):
    """Names and strings, without docstrings and comments."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    prose = {node.value for node in nodes if isinstance(node, ast.Expr)}
    fields = (value for node in nodes if node not in prose for _, value in ast.iter_fields(node))
    return {match[0] for value in fields if isinstance(value, str) for match in NAMES.finditer(value)}


def test_only_devices_and_ops_name_an_accelerator():
    """Besides the options' help, the flags of other trainers, and vLLM's transfer API."""
    files = [file for file in PACKAGE.rglob("*.py") if file.name != "vllm_transfer.py"]
    naming = {file.relative_to(PACKAGE).parts[0] for file in files if words_in_code(file)}
    assert naming == {"devices", "ops", "config", "mindspeed"}
