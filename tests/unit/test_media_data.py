"""Media in rows: every spelling, every kind of image, and every fault."""

import base64
import http.server
import json
import threading
from functools import partial
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import harness
import tiny
import tiny_media
from skylift import Config, MediaConfig, SkyliftError
from skylift.data.media import decode, sources
from skylift.engine.resolve import open_model
from tiny_media import IMAGE, encoded, picture


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_media.save(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


def sequences(model, file, **options):
    order = harness.data(model, file, **options).order
    return [sequence for sample in order.samples(0, order.epoch) for sequence in sample]


def test_every_spelling_gives_the_same_sample(model, tmp_path):
    (tmp_path / "data" / "pics").mkdir(parents=True)
    (path := tmp_path / "data" / "pics" / "a b.png").write_bytes(data := encoded(picture(0)))
    uri = "data:image/png;base64," + base64.b64encode(data).decode()

    def typed(part, **more):
        turns = [
            {"role": "user", "content": [part, {"type": "text", "text": "so"}]},
            {"role": "assistant", "content": "yes"},
        ]
        return {"messages": turns, **more}

    rows = [
        {"prompt": "<image>so", "completion": "yes", "images": ["pics/a b.png"]},
        {"question": "so", "answer": "yes", "image": "pics\\a b.png"},
        {"instruction": "<image>so", "output": "yes", "image": str(path)},
        {"conversations": [{"from": "human", "value": "<image>so"}, {"from": "gpt", "value": "yes"}], "images": [uri]},
        typed({"type": "image"}, images=[path.as_uri()]),
        typed({"type": "image", "image": "pics/a b.png"}),
        typed({"type": "image_url", "image_url": {"url": uri}}),
    ]
    tiny.write_rows(tmp_path / "data" / "rows.jsonl", rows)
    (tmp_path / "data" / "rows.csv").write_text('prompt,completion,images\n<image>so,yes,"[""pics/a b.png""]"\n')
    table = {"question": ["so"], "answer": ["yes"], "image": [{"bytes": data, "path": "gone.png"}]}
    pq.write_table(pa.table(table), tmp_path / "data" / "rows.parquet")
    found = sequences(model, tmp_path / "data")
    text = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>so<|im_end|>\n"
    text += "<|im_start|>assistant\nyes<|im_end|>\n"
    expected = tiny_media.processor("qwen2_5_vl")(text=[text], images=[picture(0)])["input_ids"][0]
    assert [x.tokens.tolist() for x in found] == [list(expected)] * 9
    assert len({x.keys.tobytes() for x in found}) == 1 and all(x.mask.sum() == 4 for x in found)


def test_a_marker_is_text_in_a_row_without_such_media(model, tmp_path):
    picture(0).save(tmp_path / "a.png")
    rows = [
        {"prompt": "<image>", "completion": "svg"},
        {"prompt": "<image><video>", "completion": "html", "image": "a.png"},
    ]
    text = list(
        map(tiny.tokenizer().decode, (x.tokens for x in sequences(model, tiny.write_rows(tmp_path / "a.jsonl", rows))))
    )
    assert "<image>" in text[0] and "<video>" in text[1] and "<image>" not in text[1]


def test_images_come_out_upright_and_in_their_colours():
    limit, colours = 10**6, np.array([[[255, 0, 0], [0, 0, 255]]], dtype=np.uint8)

    def seen(image, kind="PNG", **options):
        return np.asarray(decode.decode_image(encoded(image, kind, **options), limit)).tolist()

    exif = Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    assert seen(Image.fromarray(colours), exif=exif) == [[[255, 0, 0]], [[0, 0, 255]]]
    palette = Image.fromarray(colours).quantize(2)
    assert seen(palette) == colours.tolist()
    assert seen(palette, transparency=palette.getpixel((0, 0))) == [[[255, 255, 255], [0, 0, 255]]]
    assert seen(Image.fromarray(np.array([[[0, 0, 0, 0], [0, 0, 0, 51]]], dtype=np.uint8))) == [[[255] * 3, [204] * 3]]
    assert np.abs(np.array(seen(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG")) - [255, 0, 0]).max() <= 2
    deep = Image.fromarray(np.array([[0, 257 * 100, 65535]], dtype=np.uint16))
    assert seen(deep) == seen(deep, "TIFF") == [[[0] * 3, [100] * 3, [255] * 3]]


def test_video_is_sampled_evenly_and_sound_is_resampled(model, tmp_path):
    frames = np.arange(20, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), dtype=np.uint8)
    tiny_media.write_video(tmp_path / "a.mov", frames, fps=10)
    data = (tmp_path / "a.mov").read_bytes()
    assert decode.decode_video(data, 64, 2, 32).frames[:, 0, 0, 0].tolist() == [0, 6, 13, 19]
    for options, indices in (({"video_frames": 3}, [0, 10, 19]), ({"video_fps": 1}, [0, 19])):
        reading = open_model(Config(model=str(model), media=MediaConfig(**options)), "supervised")[1]
        assert reading.processor._decoded("video", data).indices == indices
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    tiny_media.write_sound(tmp_path / "a.wav", np.stack([16384 * tone, 0 * tone], axis=1), 44100)
    sound = decode.decode_audio((tmp_path / "a.wav").read_bytes(), 16000)
    assert np.abs(sound - np.sin(2 * np.pi * 440 * np.arange(16000) / 16000) / 4)[100:-100].max() < 0.01


def test_a_long_sound_and_a_large_video_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(decode, "_MAX_SECONDS", 1)
    monkeypatch.setattr(decode, "_MAX_CLIP_PIXELS", 3 * 64)
    tiny_media.write_sound(tmp_path / "a.wav", np.zeros((20000, 1)))
    with pytest.raises(SkyliftError, match="longer than the limit of 1 s"):
        decode.decode_audio((tmp_path / "a.wav").read_bytes(), 8000)
    tiny_media.write_video(tmp_path / "a.mov", np.zeros((4, 8, 8, 3), dtype=np.uint8))
    assert len(decode.decode_video((tmp_path / "a.mov").read_bytes(), 64, None, 3).frames) == 3
    with pytest.raises(SkyliftError, match="256 pixels in 4 frames"):
        decode.decode_video((tmp_path / "a.mov").read_bytes(), 64, None, 4)


@pytest.mark.parametrize(("stored", "named"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_a_path_finds_its_file_however_its_accents_are_stored(tmp_path, stored, named):
    (tmp_path / f"{stored}.png").write_bytes(b"pixels")
    assert sources.find("image", f".\\{named}.png", tmp_path, urls=False).data == b"pixels"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"images": ["none.png"]}, r"the image \S*none\.png does not exist"),
        ({"images": ["cut.png"]}, r"the image \S*cut\.png is broken"),
        ({"images": ["list.m3u8"]}, r"the image \S*list\.m3u8 is broken, or is none of"),
        ({"images": ["large.png"]}, r"the image \S*large\.png has 40 x 30 pixels, past the limit of 1,000"),
        ({"images": ["data:image/png;base64,A"]}, "the image's data is not whole base64"),
        ({"images": [3]}, "the image is '3'"),
        ({"images": ["a.png", "a.png"]}, "the row has 1 <image> marker and 2 in its list"),
        ({"images": []}, "the row has 1 <image> marker and 0 in its list"),
        ({"images": ["a.png"], "prompt": "<image> <|image_pad|>"}, "the row quotes the model's own placeholder"),
        ({"audio": "a.wav"}, "the row has audio, which this qwen2_5_vl model does not take"),
        ({"audio": "list.m3u8"}, r"the audio \S*list\.m3u8 is broken, or in no common format"),
        ({"audio": "long.wav"}, r"the audio \S*long\.wav lasts 2\.0 s, and the model hears only 1 s"),
    ],
)
def test_a_fault_names_its_row(model, tmp_path, row, message):
    model = tiny_media.save(tmp_path / "model", "qwen2_audio") if "audio" in row and "take" not in message else model
    picture(0).save(tmp_path / "a.png")
    picture(0, 40, 30).save(tmp_path / "large.png")
    (tmp_path / "cut.png").write_bytes(encoded(picture(0))[:400])
    tiny_media.write_sound(tmp_path / "long.wav", np.zeros((32000, 1)))
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nlong.wav\n#EXT-X-ENDLIST\n")
    tiny_media.write_sound(tmp_path / "a.wav", np.zeros((8000, 1)))
    good = {"prompt": "so", "completion": "yes"} | ({"audio": "a.wav"} if model.name == "model" else {"image": "a.png"})
    file = tiny.write_rows(tmp_path / "rows.jsonl", [good, {"prompt": "<image>", "completion": "no"} | row])
    with pytest.raises(SkyliftError, match=rf"rows\.jsonl, line 2: {message}"):
        sequences(model, file, media__limit=1000)
    assert len(sequences(model, file, media__limit=1000, data__on_error="skip")) == 1


def test_a_url_is_fetched_only_on_request(model, tmp_path):
    picture(0).save(tmp_path / "a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        row = {"prompt": "so", "completion": "yes", "image": f"http://127.0.0.1:{server.server_port}/a.png"}
        file = tiny.write_rows(tmp_path / "rows.jsonl", [row])
        with pytest.raises(SkyliftError, match=r"line 1: the image is a URL.*--media\.urls true"):
            sequences(model, file)
        assert not asked
        (found,) = sequences(model, file, media__urls=True)
        server.shutdown()
    assert asked == ["/a.png"] and found.media[0].source == (tmp_path / "a.png").read_bytes()


def test_a_cut_never_goes_through_an_image(model, tmp_path):
    picture(0).save(tmp_path / "a.png")
    turns = [{"role": role, "content": text} for role, text in [("user", "<image>"), ("assistant", "ok")] * 2]
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": turns, "images": ["a.png"] * 2}])
    (whole,) = sequences(model, file)
    second = whole.media[1]
    for length, kept, images in (
        (second.start + 1, second.start, 1),
        (second.end - 1, second.start, 1),
        (second.end, second.end, 2),
    ):
        (cut,) = sequences(model, file, max_length=length)
        assert (len(cut), len(cut.media), (cut.tokens == IMAGE).sum()) == (kept, images, 6 * images)


def test_the_shuffle_keeps_an_images_samples_together(model, tmp_path):
    names = [tiny_media.write_media(tmp_path, "image", seed)[0] for seed in range(6)]
    file = tiny.write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "so", "completion": str(n), "image": names[n % 6]} for n in range(30)]
    )

    def epochs(**options):
        order = harness.data(model, file, shuffle=True, **options).order
        return [[x for (x,) in order.samples(start, 30)] for start in (0, 30)]

    runs = [[name for name, _ in groupby(x.media[0].digest for x in epoch)] for epoch in epochs() + epochs(seed=1)]
    assert {len(each) for each in runs} == {6} and len(set(map(tuple, runs))) == 4
    assert all(len({x.tokens.tobytes() for x in epoch}) == 30 for epoch in epochs())
    assert len(list(groupby(x.media[0].digest for x in epochs(media__together=False)[0]))) > 15


def test_a_changed_file_is_noticed(model, cli, tmp_path):
    picture(0).save(tmp_path / "a.png")
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "so", "completion": "yes", "image": "a.png"}])
    assert cli("preprocess", "--model", model, "--data", file, "--output", tmp_path / "store")[0] == 0
    assert json.loads((tmp_path / "store" / "store.json").read_text())["version"] == 2
    (before,) = sequences(model, file)
    assert sequences(model, tmp_path / "store")[0].keys.tolist() == before.keys.tolist()
    with pytest.raises(SkyliftError, match="was prepared with another processor"):
        sequences(model, tmp_path / "store", media__processor={"do_normalize": False})
    picture(1, 32, 32).save(tmp_path / "a.png")
    assert len(sequences(model, file)[0]) == len(before) + 10
    with pytest.raises(SkyliftError, match=r"a\.png has changed or gone since"):
        harness.train(model, tmp_path / "store", tmp_path / "out", steps=1)
    with pytest.raises(SkyliftError, match="this processor has no option 'tiles'"):
        sequences(model, file, media__processor={"tiles": 1})


@pytest.mark.parametrize(
    "name", ["mllm_demo", "mllm_audio_demo", pytest.param("mllm_video_demo", marks=tiny_media.VISION)]
)
def test_llama_factorys_files_train_as_they_are(model, shared, tmp_path, name):
    if "audio" in name:  # whose sounds last longer than the tiny model's second
        model = tiny_media.save(tmp_path / "model", "qwen2_audio", seconds=15)
    file = shared / "llama-factory" / f"{name}.json"
    rows = json.loads(file.read_text())
    named = [len(row.get("images") or row.get("videos") or row["audios"]) for row in rows]
    assert [len(x.media) for x in sequences(model, file)] == named
    first, *_, last = harness.train(model, file, tmp_path / "out", epochs=2, batch_size=len(rows), lr=1e-2)
    assert last["loss"] < first["loss"]


@pytest.mark.parametrize(
    ("size", "options", "expected"),
    [
        ((64, 32), {"media__image_max_pixels": 512}, (32, 16)),
        ((8, 4), {"media__image_min_pixels": 512}, (32, 16)),
        ((24, 16), {"media__image_min_pixels": 100, "media__image_max_pixels": 512}, (24, 16)),
    ],
)
def test_an_image_is_brought_within_a_range_of_pixels(model, tmp_path, size, options, expected):
    picture(0, *size).save(tmp_path / "a.png")
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "so", "completion": "yes", "image": "a.png"}])
    sequences(model, file)  # The cache must not answer for other options.
    (sequence,) = sequences(model, file, **options)
    processor = open_model(harness.settings(model, file, **options), "all")[1].processor
    wanted = tiny_media.processor("qwen2_5_vl").image_processor(picture(0, *size).resize(expected), return_tensors="pt")
    assert processor.chunk(list(sequence.media)).inputs["pixel_values"].equal(wanted["pixel_values"])
    with pytest.raises(SkyliftError, match=r"--media\.image-min-pixels is above --media\.image-max-pixels"):
        sequences(model, file, media__image_min_pixels=9, media__image_max_pixels=8)


@tiny_media.needs_vision
def test_so_are_a_videos_frames(model, tmp_path):
    tiny_media.write_video(tmp_path / "a.mov", np.zeros((4, 32, 32, 3), np.uint8))
    file = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "so", "completion": "yes", "video": "a.mov"}])
    (sequence,) = sequences(model, file, media__video_max_pixels=256, media__image_max_pixels=64)
    assert (sequence.tokens == tiny_media.VIDEO).sum() == 2 * 2 * 2
