"""Reading launch scripts, against bash itself."""

import shutil
import subprocess

import pytest

from skylift.errors import SkyliftError
from skylift.mindspeed import shell

SCRIPTS = {
    "continued": 'A="--x 1 \\\n  --y 2\n  --z"\nshow $A "$A" --last \\\n   3 | cat',
    "quotes": """V='a $B "c"'; B=b\nshow $V "$V" '$V' "${B}c" $B/d "" x""y \\$B "q\\"r" '{"k": "v w"}'""",
    "defaults": 'E=\nshow ${E:-one} ${E-two} ${U:-three} ${W:=four} $W $NOTHING "${1:-first}" "$@" ${@:2}',
    "arithmetic": "N=8\nM=3\nW=$(($N * $M))\nshow $W $((W / 5 + N % M - 1)) $((2 * (N + M)))",
    "arrays": 'A=(\n  --x 1  # it\'s one\n  "--y" "2 3"\n)\nA+=(--z)\nshow ${A[@]} "${A[@]}" $A',
    "appended": 'A="--x 1"\nA+=" --y 2"\nexport B="$A --z"\nshow $B',
    "branches": 'L=None\nif [ "$L" != "None" ]; then\n A="--x"\nelif [ -z "$Q" ]; then A="--y"\nelse\n A="--z"\nfi\n'
    "N=3\n[ $N -gt 2 ] && B=big\n[ $N -gt 5 ] && B=huge\n[[ $N == 4 ]] || C=other\nshow $A $B $C",
    "no arguments": 'A=1\nfor x in $*; do A=$(echo ${x#*=}); done\nfor x in "$@"\ndo A=3\ndone\nshow $A',
    "counted": "F=launch.sh\nN=$(cat $F | wc -l)\nshow $(($N * 8))\n",
    "comments": "# show no\nshow a#b --x 1 # --y 2\n#show \\\nshow again",
    "redirected": "cat > /dev/null <<END\nshow hidden\nEND\nX=1 show --a b 2>&1 | cat; show --c 2> /dev/null &\nwait",
}


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", SCRIPTS)
def test_words_are_those_of_bash(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "launch.sh").write_text(SCRIPTS[name])
    harness = "show() { printf '%s\\037' \"$@\"; printf '\\036'; }\n" + SCRIPTS[name]
    printed = subprocess.run(["bash", "-c", harness], capture_output=True, text=True, check=True, cwd=tmp_path).stdout
    commands = [[word.text for word in command] for command in shell.read(path, {}).commands]
    assert [words[1:] for words in commands if words[0] == "show"] == [
        call.split("\x1f")[:-1] for call in printed.split("\x1e")[:-1]
    ]


def test_a_word_knows_its_file_and_line(tmp_path):
    (tmp_path / "common.sh").write_text('\nSHARED="--a \\\n  --b"\nsource common.sh\n')
    (path := tmp_path / "launch.sh").write_bytes(
        b'source common.sh\r\nOWN="\r\n --c\r\n"\r\nrun $SHARED $OWN \\\r\n --d'
    )
    (command,) = shell.read(path, {}).commands
    places = {word.text: (word.path.name, word.line) for word in command[1:]}
    assert places == {
        "--a": ("common.sh", 2),
        "--b": ("common.sh", 3),
        "--c": ("launch.sh", 3),
        "--d": ("launch.sh", 6),
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('A=1\nB="--x\nrun $B\n', "line 2: a quote"),
        ('if grep -q x f; then\n A="--x"\nfi\nrun $A', "line 2: only running could tell"),
        ("A=xxxxxxxx\n" + "A=$A$A$A$A\n" * 30, "expands to over"),
        ("run " + "$(" * 5000, "nest too deeply"),
    ],
    ids=["unclosed", "condition", "endless", "nested"],
)
def test_what_cannot_be_read_is_an_error(text, message, tmp_path):
    (path := tmp_path / "launch.sh").write_text(text)
    with pytest.raises(SkyliftError, match=message):
        shell.read(path, {})
