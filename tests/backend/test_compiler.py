"""If the compiler or the cache is broken, the result is still right, with at most one warning."""

import os
import shutil
import stat
import sys
import time
import warnings

import pytest
import torch

import layerwise
from layerwise.backend.native import compiler

from ..helpers import assert_same_weights, ignore_advice, needs_compiler, regression, regressor
from .conftest import restart

pytestmark = [
    needs_compiler,
    ignore_advice,
    pytest.mark.skipif(os.name != "posix", reason="needs a shell"),
]

DATA = regression()
OPTIONS = {"epochs": 2, "stage_options": [{"subalgo": "adam"}], "learning_rate": 0.01}
SOURCE = "int answer(void) { return 42; }"


def trained(**options):
    """The net, and the warnings about its kernel."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net = regressor().pretrain(DATA, **OPTIONS | options)
    return net, [str(each.message) for each in caught if "compile" in str(each.message)]


def script(folder, text):
    (path := folder / "my cc").write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("echo 'cannot find crt1.o' >&2; exit 1", "cannot find crt1.o"),
        ("printf '\\377\\033[2J' >&2; kill -9 $$", r"\x1b[2J"),
        ("exit 0", "wrote no library"),
        ("echo garbage > kernel.so", "cannot be written or loaded"),
        ('echo "int other;" > kernel.c; exec cc "$@"', "cannot be loaded"),
        ("sed -i.old 's/((sum) +/((sum) -/' kernel.c; exec cc \"$@\"", "are wrong"),
        ("sed -i.old 's/^    UPDATE$//' kernel.c; exec cc \"$@\"", "gave wrong values"),
    ],
    ids=["fails", "crashes", "idles", "garbage", "other code", "wrong products", "wrong rule"],
)
def test_a_broken_compiler_leaves_the_eager_rule(cache, monkeypatch, tmp_path, text, said):
    monkeypatch.setenv("CC", script(tmp_path, text))
    net, (warning,) = trained()
    assert said in warning
    assert_same_weights(net, trained(compile=False)[0])
    assert repr(net.plan()).endswith("eager")
    assert not trained(compile=True)[1]


def test_a_repaired_compiler_does_not_meet_its_wrong_library(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", script(tmp_path, "sed -i.old 's/^    UPDATE$//' kernel.c; cc \"$@\""))
    assert trained()[1]
    script(tmp_path, 'cc "$@"')
    restart(monkeypatch)
    assert not trained()[1]


def test_a_compiler_that_hangs_is_given_up(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", script(tmp_path, "exec sleep 60"))
    monkeypatch.setattr(compiler, "_MAX_SECONDS", 0.1)
    assert "TimeoutExpired" in trained()[1][0]


@pytest.mark.parametrize("variable", ["PATH", "CC"])
def test_without_a_compiler_one_message_says_what_to_install(cache, monkeypatch, variable):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, str(cache / "nothing"))
    net, (warning,) = trained()
    assert "no C compiler" in warning and "Install" in warning
    assert_same_weights(net, trained(compile=False)[0])


def test_the_eager_rule_and_predicting_compile_nothing(cache):
    trained(compile=False)[0].predict(DATA[0])
    assert not cache.exists()


def test_the_plan_has_room_for_the_rule_that_will_run(cache, monkeypatch):
    net = layerwise.Regressor([2048, 2048, 8], device="cpu")
    native, eager = (net.plan(compile=each).peak_bytes for each in (None, False))
    monkeypatch.setenv("CC", "false")
    restart(monkeypatch)
    with pytest.warns(layerwise.TrainingWarning, match="cannot be compiled"):
        assert net.plan().peak_bytes == eager > native


def test_a_native_run_resumes_without_a_compiler(cache, monkeypatch, path):
    options = {"stage_options": [], "algo": "rmsprop", "compile": True, "keep_best": False}
    unbroken, _ = trained(epochs=4, **options)
    trained(save_progress=path, **options)
    monkeypatch.setenv("CC", "false")
    restart(monkeypatch)
    with pytest.warns(layerwise.TrainingWarning) as caught:
        net = regressor().pretrain(
            DATA, save_progress=path, resume=True, **OPTIONS | options | {"epochs": 4}
        )
    assert ["cannot be compiled" in str(each.message) for each in caught] == [True]
    assert_same_weights(net, unbroken, 1e-12)


def test_a_library_is_built_once_into_a_private_folder(cache, monkeypatch):
    assert compiler.load(SOURCE, ()).answer() == 42
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700
    monkeypatch.setenv("PATH", "")
    assert compiler.load(SOURCE, ()).answer() == 42
    assert len(list(cache.iterdir())) == 1


def test_a_cache_that_cannot_be_written_costs_only_time(cache):
    cache.write_text("A file is in the way.")
    net, said = trained()
    assert not said and repr(net.plan()).endswith("native")
    assert_same_weights(net, trained(compile=False)[0], 1e-9)


def test_a_folder_that_others_can_write_to_is_not_used(cache):
    cache.mkdir()
    cache.chmod(0o777)
    assert compiler.load(SOURCE, ()).answer() == 42
    assert not list(cache.iterdir())


def built_elsewhere(text):
    """A library that is in the cache, and that this process has not loaded."""
    folder = compiler._private_cache()
    before = set(folder.iterdir())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "_open", lambda path: path)
        compiler.load(text, ())
    (path,) = set(folder.iterdir()) - before
    return path


@pytest.mark.parametrize("damage", ["empty", "cut", "changed", "another library"])
def test_a_damaged_library_is_built_again(cache, damage):
    path, other = built_elsewhere(SOURCE), built_elsewhere(SOURCE.replace("42", "7"))
    content = path.read_bytes()
    path.write_bytes(
        {
            "empty": b"",
            "cut": content[:5000],
            "changed": content.replace(b"answer", b"anzwer"),
            "another library": other.read_bytes(),
        }[damage]
    )
    assert compiler.load(SOURCE, ()).answer() == 42


def test_a_library_for_other_vectors_is_never_taken(cache, monkeypatch):
    monkeypatch.setitem(compiler._VECTOR_FLAGS, "OTHER", ["-DOTHER"])
    text = "int answer(void) {\n#ifdef OTHER\n__builtin_trap();\n#endif\nreturn 42; }"
    ours = built_elsewhere(text)
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "OTHER")
        theirs = built_elsewhere(text)
    ours.unlink()
    shutil.copy(theirs, cache / f"{ours.name[:33]}{theirs.name[33:]}")
    assert compiler.load(text, ()).answer() == 42


def test_each_kind_of_cpu_has_libraries_of_its_own(cache, monkeypatch, tmp_path):
    monkeypatch.setattr(compiler, "_CPU_INFO", info := tmp_path / "cpuinfo")
    monkeypatch.setattr(compiler, "_cpu", compiler._cpu.__wrapped__)
    names = []
    for part, speed in ("0xd0c", 50), ("0xd40", 50), ("0xd0c", 243):
        info.write_text(f"processor\t: 0\nBogoMIPS\t: {speed}\nCPU part\t: {part}\n")
        names.append(compiler.load(SOURCE, ())._name)
    assert names[0] == names[2] != names[1]


def test_a_terminals_ctrl_c_does_not_reach_the_compiler():
    group = compiler.run([sys.executable, "-S", "-c", "import os; print(os.getpgrp())"])
    assert int(group) != os.getpgrp()


def load_at_once(folder, barrier):
    os.environ["LAYERWISE_CACHE_DIR"] = str(folder)
    barrier.wait()
    sys.exit(compiler.load(SOURCE, ()).answer())


def test_processes_that_start_at_once_share_the_cache(cache, processes):
    barrier = processes.Barrier(4)
    pool = [processes.Process(target=load_at_once, args=(cache, barrier)) for _ in range(4)]
    for process in pool:
        process.start()
    for process in pool:
        process.join()
    assert [process.exitcode for process in pool] == [42] * 4
    assert {path.suffix for path in cache.iterdir()} == {".so"}


def test_what_a_killed_build_left_is_removed_later(cache):
    cache.mkdir(0o700)
    for name in "old", "running":
        (cache / f"layerwise-build-{name}").mkdir()
    os.utime(cache / "layerwise-build-old", (time.time() - 3600,) * 2)
    compiler.load(SOURCE, ())
    assert [path.name for path in cache.glob("layerwise-*")] == ["layerwise-build-running"]


def test_a_builds_lock_tells_at_once_whether_it_was_killed(cache):
    compiler.load(SOURCE, ())
    (cache / "layerwise-build-killed").mkdir()
    (cache / "layerwise-build-killed.lock").touch()
    with compiler._build_folder(cache) as running:
        os.utime(running, (0, 0))
        compiler.load(SOURCE, ())
        assert running.exists()
    assert [path.suffix for path in cache.iterdir()] == [".so"]


def test_clang_gives_the_same_bits(cache, monkeypatch):
    if not (shutil.which("clang") and shutil.which("gcc")):
        pytest.skip("needs both clang and gcc")
    nets = []
    for name in "gcc", "clang":
        monkeypatch.setenv("CC", name)
        restart(monkeypatch)
        net, said = trained(batch_size=2, epochs=1, max_global_norm=0.1)
        nets.append(net)
        assert not said
    assert_same_weights(*nets)
