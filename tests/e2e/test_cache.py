"""`skylift cache`."""

import os
import time

from filelock import FileLock

import harness
import tiny


def age(entry, days):
    for path in [entry, *entry.rglob("*")]:
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_pruning_takes_the_old_and_nothing_that_is_not_ours(llama, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("SKYLIFT_CACHE", str(cache := tmp_path / "cache"))
    assert cli("cache")[1] == f"{cache} holds 0 entries, 0.0 MB.\n" and not cache.exists()
    files, stores, tokens = [], [], []
    for count, days in ((3, 90), (5, 10), (7, 1)):
        files.append(tiny.write_rows(tmp_path / f"{count}.jsonl", tiny.chat_rows(count)))
        tokens.append(harness.epoch(llama, files[-1]))
        stores += [x for x in (cache / "data").iterdir() if x.is_dir() and x not in stores]
        age(stores[-1], days)
    model, latents = cache / "models" / ("a" * 32), cache / "latents-v1" / ("b" * 32)
    others = [cache / "data" / "mine", cache / "notes" / ("c" * 32)]
    for folder in (model, latents, *others):
        folder.mkdir(parents=True)
        (folder / "file").write_bytes(bytes(2_000_000))
        age(folder, 5 if folder == latents else 400)

    listed = cli("cache")[1].splitlines()
    assert f"7 rows (prompt/completion), {sum(len(x[0][0]) for x in tokens[2]):,} tokens" in listed[1]
    assert "2.0 MB  latents" in listed[2] and "holds 5 entries" in listed[-1]
    assert "Would remove 1 entry" in cli("cache", "prune", "--dry-run")[1] and stores[0].exists()
    assert "Removed 1 entry" in cli("cache", "prune")[1]
    assert [x.exists() for x in stores] == [False, True, True]
    assert "Removed 2 entries" in cli("cache", "prune", "--max-size", 0.001)[1] and stores[2].exists()
    with FileLock(stores[2].with_suffix(".lock")):
        assert "another process is writing it" in cli("cache", "prune", "--older-than", 0)[2]
    assert model.exists() and "Removed 2 entries" in cli("cache", "prune", "--older-than", 0, "--models")[1]
    assert all((folder / "file").exists() for folder in others) and not model.exists()
    assert harness.epoch(llama, files[0]) == tokens[0]
    assert "are for `skylift cache prune`" in cli("cache", "--older-than", 3)[2]
