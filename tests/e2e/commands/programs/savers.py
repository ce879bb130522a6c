"""Saves a checkpoint in every usual way, over the user's own and beside it, and loads each again."""

import os
import pickle
import shutil
import sqlite3
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import safetensors.torch
import tokenizers
import torch
import torch.distributed.checkpoint as dcp
from torch.utils.tensorboard import SummaryWriter


def save_and_load(folder, value):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    state, array = {"w": torch.full((4,), value)}, np.full(4, value)
    loaded = []

    torch.save(state, folder / "model.pt")
    loaded += [torch.load(folder / "model.pt", mmap=mmap)["w"] for mmap in (False, True)]
    torch.save(state, str(folder / "old.pt"), _use_new_zipfile_serialization=False)
    loaded.append(torch.load(folder / "old.pt")["w"])
    safetensors.torch.save_file(state, folder / "model.safetensors")
    loaded.append(safetensors.torch.load_file(folder / "model.safetensors")["w"])
    dcp.save(state, checkpoint_id=folder / "sharded", no_dist=True)
    dcp.load(target := {"w": torch.zeros(4)}, checkpoint_id=folder / "sharded", no_dist=True)
    loaded.append(target["w"])

    np.save(folder / "w.npy", array)
    np.savez(folder / "w.npz", w=array)
    np.savetxt(folder / "w.txt", array)
    array.tofile(folder / "w.bin")
    loaded += [np.load(folder / "w.npy", mmap_mode="r"), np.load(folder / "w.npz")["w"], np.loadtxt(folder / "w.txt")]
    loaded += [np.fromfile(folder / "w.bin"), np.memmap(folder / "w.bin", dtype=float, mode="r+")]

    for place in (folder, None):  # the usual atomic save, from beside the target and from the temporary folder
        with tempfile.NamedTemporaryFile(dir=place, delete=False) as draft:
            pickle.dump(array, draft)
        shutil.move(draft.name, folder / "w.pickle")
        loaded.append(pickle.loads((folder / "w.pickle").read_bytes()))
    with tarfile.open(folder / "w.tar", "w") as archive:
        archive.add(folder / "w.npy", "w.npy")
    with sqlite3.connect(folder / "runs.db") as database:
        database.execute("create table if not exists runs (value)")
        database.execute("insert into runs values (?)", (value,))
    tokenizers.Tokenizer(tokenizers.models.WordLevel({str(value): 0}, "?")).save(str(folder / "tokenizer.json"))
    assert tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab() == {str(value): 0}
    with SummaryWriter(os.fspath(folder / "board")) as board:
        board.add_scalar("loss", value, 1)

    assert all(list(item) == [value] * 4 for item in loaded), loaded
    print("saved and loaded", folder)
