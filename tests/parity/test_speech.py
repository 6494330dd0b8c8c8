"""Speech recognition: the rows that people have, and the loss and transcripts of plain transformers."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import harness
import plain
import skylift
import tiny
import tiny_media
from plain_media import logprobs, plain_backward, reference, small
from skylift import SkyliftError
from skylift.engine.resolve import open_model

# It behaves as Qwen3-ASR's does: always a system turn, and of the user's turn only the sounds.
TEMPLATE = (
    "{% macro text(m) %}{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "{% endmacro %}<|im_start|>system\n{% for m in messages if m.role == 'system' %}{{ text(m) }}{% endfor %}"
    "<|im_end|>\n<|im_start|>user\n{% for m in messages if m.content is not string %}"
    "{% for x in m.content if x.type == 'audio' %}<|audio_bos|><|AUDIO|><|audio_eos|>{% endfor %}{% endfor %}"
    "<|im_end|>\n{% for m in messages if m.role == 'assistant' %}<|im_start|>assistant\n{{ text(m) }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture(scope="module")
def recogniser(tmp_path_factory):
    folder = tiny_media.save(tmp_path_factory.mktemp("asr"), "qwen3_asr")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def write_sounds(folder, lengths):
    """Each sound's name and samples."""
    sounds = [np.random.default_rng(length).integers(-9000, 9000, (length, 1)) for length in lengths]
    for number, samples in enumerate(sounds):
        tiny_media.write_sound(folder / f"{number}.wav", samples)
    return [(f"{number}.wav", (x[:, 0] / 32768).astype(np.float32)) for number, x in enumerate(sounds)]


def texts(model, file, **options):
    """For each row, its text with one placeholder for the sound, and the part that is trained."""
    tokenizer = tiny_media.processor("qwen3_asr").tokenizer
    return [
        (
            tokenizer.decode([x for n, x in enumerate(ids) if x != tiny_media.AUDIO or ids[n - 1] != x]),
            tokenizer.decode(np.array(ids)[mask]),
        )
        for ((ids, mask),) in harness.epoch(model, file, **options)
    ]


def chat(answer, context=""):
    turns = [("system", context), ("user", "<|audio_bos|><|AUDIO|><|audio_eos|>"), ("assistant", answer)]
    return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns), f"{answer}<|im_end|>"


def test_the_rows_that_people_have(recogniser, tmp_path):
    (tmp_path / "clips").mkdir()
    write_sounds(tmp_path, [9000])
    write_sounds(tmp_path / "clips", [9000, 9000])
    english, unnamed = chat("language English<asr_text>a kite"), chat("language None<asr_text>a kite")
    turns = [("system", "kites"), ("user", "<audio>"), ("assistant", "a kite")]
    rows = [
        ({"audio": "0.wav", "text": "language English<asr_text>a kite"}, english),  # Qwen's
        ({"audio": "0.wav", "text": "a kite", "prompt": "kites"}, chat("language None<asr_text>a kite", "kites")),
        ({"audio": "0.wav", "messages": [{"role": x, "content": y} for x, y in turns]}, chat("a kite", "kites")),
        ({"audio_filepath": "0.wav", "text": "a kite", "duration": 0.6, "offset": 0.0, "lang": "en_US"}, english),
        ({"key": "1", "wav": "0.wav", "txt": "a kite"}, unnamed),  # WeNet's
        ({"key": "1", "source": "0.wav", "target": "a kite"}, unnamed),  # FunASR's
        ({"audio": "0.wav", "transcript": "a kite", "language": "swahili"}, chat("language Swahili<asr_text>a kite")),
        ({"audio": "0.wav", "text": ""}, chat("language None<asr_text>")),  # no speech
    ]
    assert texts(recogniser, tiny.write_rows(tmp_path / "a.jsonl", [x for x, _ in rows])) == [x for _, x in rows]
    tables = {
        "train.tsv": "client_id\tpath\tsentence\tup_votes\tlocale\nc\t1.wav\ta kite\t2\ten\n",  # Common Voice's
        "metadata.csv": "\ufefffile_name,Transcription,language\r\n0.wav,a kite,English\r\n",  # an audiofolder
    }
    for name, text in tables.items():
        (tmp_path / name).write_bytes(text.encode())
        assert texts(recogniser, tmp_path / name) == [english]
    stored = {"audio": [{"bytes": (tmp_path / "0.wav").read_bytes(), "path": "gone.wav"}], "words": ["a kite"]}
    pq.write_table(pa.table(stored | {"text": ["A KITE"]}), tmp_path / "a.parquet")
    assert texts(recogniser, tmp_path / "a.parquet", data__columns={"text": "words"}) == [unnamed]


def test_what_is_not_understood_is_said(recogniser, cli, tmp_path):
    write_sounds(tmp_path, [9000])
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"audio": "0.wav", "text": "so", "lang": "sw", "speaker": "b"}])
    said = " ".join(cli("preprocess", "--model", recogniser, "--data", file, "--output", tmp_path / "store")[2].split())
    assert "no name for the language 'sw'" in said and "'speaker' in 1 row" in said
    faults = {
        "a part of its sound, from 'offset' on": {"audio_filepath": "0.wav", "text": "so", "offset": 0.2},
        "'audio' is empty": {"audio": "", "text": "so"},
        "drops the user turn": {"audio": "0.wav", "prompt": "Translate it.", "completion": "so"},
    }
    for message, row in faults.items():
        with pytest.raises(SkyliftError, match=f"line 1.*{message}"):
            texts(recogniser, tiny.write_rows(file, [row]))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_asr", "thinker_config": {}}))
    with pytest.raises(SkyliftError, match=r"such as Qwen/Qwen3-ASR-1\.7B-hf"):
        texts(tmp_path, file)


def test_a_model_that_chats_is_asked_for_the_transcript(saved_once, tmp_path):
    write_sounds(tmp_path, [9000])
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"audio": "0.wav", "prompt": "Write it.", "sentence": "a kite"}])
    ((text, trained),) = texts(saved_once(tiny_media.save, "qwen2_audio"), file)
    assert "<|audio_eos|>Write it.<|im_end|>" in text and trained == "a kite<|im_end|>"
    prompts = skylift.load_data(harness.settings(saved_once(tiny_media.save, "qwen2_audio"), file), view="prompts")
    ((prompt,),) = prompts._order.samples(0, 1)
    assert prompt.metadata["truth"] == prompt.metadata["columns"]["sentence"] == "a kite"  # both are for rewards


def test_training_and_transcripts_equal_those_of_transformers(recogniser, cli, tmp_path):
    """The sounds are encoded in one batch. Two are longer than the feature extractor's `chunk_length`."""
    sounds = write_sounds(tmp_path, [3000, 12345, 16081, 37000])
    rows = [{"audio": name, "text": f"kite {name}", "language": "en", "prompt": "kites"} for name, _ in sounds]
    file, (model, processor) = tiny.write_rows(tmp_path / "a.jsonl", rows), reference(recogniser, "qwen3_asr")
    processor.chat_template, found, transcripts = TEMPLATE, [], []
    for name, sound in sounds:
        prompt = processor.apply_transcription_request(sound, prompt="kites")
        transcripts.append(model.generate(**prompt, max_new_tokens=4)[0, prompt.input_ids.shape[1] :].tolist())
        answer = processor.tokenizer.encode(f"language English<asr_text>kite {name}<|im_end|>", return_tensors="pt")
        whole = {**prompt, "input_ids": torch.cat([prompt.input_ids, answer], 1), "attention_mask": None}
        found.append(logprobs(model, whole, prompt.input_ids.shape[1]))
    (loss := -torch.cat(found).mean()).backward()
    engine, data = harness.engine_for(recogniser, file)
    plan = engine.plan(data.samples(0, len(rows)))
    ((chunk,),) = (decoding.result() for decoding in plan.media.chunks)
    with torch.autocast("cpu"):  # as when a model generates in bf16
        again = open_model(harness.settings(recogniser, file), "all")[1].processor.chunk(chunk.batch.media)
    torch.testing.assert_close(again.inputs, chunk.batch.inputs, rtol=0, atol=0)
    assert engine.accumulate(plan)["loss"].item() == pytest.approx(loss.item(), rel=1e-5)
    plain.assert_same_gradients(engine.decoder.model, model)
    tiny.write_rows(file, [{"audio": name, "prompt": "kites"} for name, _ in sounds])
    output = cli("generate", "--model", recogniser, "--data", file, "--temperature", 0, "--max-new-tokens", 4)[1]
    assert [json.loads(line)["tokens"] for line in output.splitlines()] == transcripts


@tiny_media.needs_vision
def test_a_sound_has_the_same_features_beside_any_other(saved_once, tmp_path):
    name, sounds = "qwen3_omni_moe_thinker", write_sounds(tmp_path, [3000, 12345, 15900, 17001, 37000])
    rows = [{"audio": file, "transcript": "a kite"} for file, _ in sounds]
    model, processor = reference(saved_once(tiny_media.save, name), name)
    plain_backward(
        model, processor, [([{"type": "audio"}], "a kite", [("audio", x)]) for _, x in sounds], **small(name)
    )
    engine, data = harness.engine_for(saved_once(tiny_media.save, name), tiny.write_rows(tmp_path / "a.jsonl", rows))
    engine.accumulate(engine.plan(data.samples(0, len(rows))))
    plain.assert_same_gradients(engine.decoder.model, model)
