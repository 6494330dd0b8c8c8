"""Rows for speech recognition, a sound and its transcript, as the chat that a model is trained on."""

import re
from pathlib import Path
from typing import Any

from skylift.data.readers.row import Row
from skylift.data.rows import columns, shapes
from skylift.data.rows.fields import is_filled
from skylift.data.rows.values import as_text, as_word
from skylift.errors import RowError

# After the standard names, those of NeMo, Hugging Face's audiofolder, WeNet, FunASR and Common Voice.
SOUNDS = ("audio", "audios", "audio_filepath", "audio_path", "file_name", "wav", "source", "path")
TRANSCRIPTS = ("text", "sentence", "transcription", "transcript", "txt", "target")
_LANGUAGE_COLUMNS = ("language", "lang", "locale")
_OF_OTHER_SCHEMAS = {*shapes.CHATS, *shapes.QUESTIONS, *shapes.TRUTHS, "chosen", "completions"} - {"prompt"}
_SOUND_FILE = re.compile(r"\.(wav|mp3|flac|ogg|opus|m4a|aac|aiff?|webm|mp4)\s*$", re.IGNORECASE)

_RECOGNISER = "qwen3_asr"  # It does nothing else, takes context as its system turn, and first names the language.
_TEXT_TAG = "<asr_text>"
_LANGUAGE_NAMES = dict(
    pair.split(":")
    for pair in "ar:Arabic cs:Czech da:Danish de:German el:Greek en:English es:Spanish fa:Persian fi:Finnish "  # noqa: SIM905
    "fil:Filipino fr:French hi:Hindi hu:Hungarian id:Indonesian it:Italian ja:Japanese ko:Korean mk:Macedonian "
    "ms:Malay nl:Dutch pl:Polish pt:Portuguese ro:Romanian ru:Russian sv:Swedish th:Thai tr:Turkish vi:Vietnamese "
    "yue:Cantonese zh:Chinese".split()
)


def as_chat(row: Row, mapping: dict[str, str], family: str, keep_columns: bool = False) -> Row:
    """The row with `messages` and `audios` in place of its sound and transcript. Any other row comes back as it is.

    To a model that does more than transcribe, `text` beside a sound is a document to pretrain on. With `keep_columns`
    the transcript and its language also stay as they are, for a reward function to read.
    """
    if not isinstance(row.value, dict):
        return row
    values, (keys, mapped) = dict(row.value), columns.standard_keys(row.value, mapping)

    def find(*names: str) -> str:
        """The first that is filled or, failing that, present. One that the user chose goes before the others."""
        present = [name for name in names if name in keys and values[keys[name]] is not None]
        return min(present, key=lambda name: (name not in mapped, not is_filled(values[keys[name]])), default="")

    def take_text(name: str) -> str:
        if not name:
            return ""
        return as_text(
            values[keys[name]] if keep_columns and name != "prompt" else values.pop(keys[name]), name
        ).strip()

    sound = find(*(x for x in SOUNDS if x.startswith("audio") or _SOUND_FILE.search(str(values.get(keys.get(x))))))
    transcript, is_recogniser = find(*TRANSCRIPTS), family == _RECOGNISER
    has_schema = any(is_filled(values[keys[name]]) for name in _OF_OTHER_SCHEMAS.intersection(keys))
    if not sound or has_schema or not (is_recogniser or transcript not in ("", "text")):
        return row
    if (start := find("offset", "start")) and as_word(values[keys[start]]).strip("0."):
        raise RowError(
            f"the row is a part of its sound, from {keys[start]!r} on. Cut each part into a file of its own."
        )
    context, notes = take_text(find("prompt")), list(row.notes)
    if is_recogniser:
        turns = [{"role": "system", "content": context}] * bool(context) + [{"role": "user", "content": ""}]
    else:
        turns = [{"role": "user", "content": context}]
    if transcript:
        text = take_text(transcript)
        if is_recogniser and _TEXT_TAG not in text:
            text = f"language {_language_name(take_text(find(*_LANGUAGE_COLUMNS)), notes)}{_TEXT_TAG}{text}"
        turns.append({"role": "assistant", "content": text})
    audio = _in_clips(values.pop(keys[sound]), row.folder) if sound == "path" else values.pop(keys[sound])
    if not is_filled(audio):
        raise RowError(f"the row's {keys[sound]!r} is empty. Name a sound, or remove the row.")
    return row._replace(value=values | {"messages": turns, "audios": audio}, notes=tuple(notes))


def _language_name(given: str, notes: list[str]) -> str:
    """From a name in English, or a code such as `zh-CN`. "None" is the model's own word for no language."""
    code = re.split("[-_]", given.lower())[0]
    if code in _LANGUAGE_NAMES or len(code) > 3:
        return _LANGUAGE_NAMES.get(code) or given.title()
    if given:
        notes.append(f"the model has no name for the language {code!r}, so that is unused. Write its name in English.")
    return "None"


def _in_clips(name: Any, folder: Path) -> Any:
    """Common Voice's tables lie beside a folder with the sounds."""
    return f"clips/{name}" if (folder / "clips").is_dir() and not re.search(r"[/\\]", str(name)) else name
