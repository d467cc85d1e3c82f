import subprocess
import sys

WITHOUT_EXTRAS = """
import sys
extras = "sklearn", "matplotlib", "onnx", "onnxscript", "safetensors", "pandas", "scipy"
sys.modules.update(dict.fromkeys(extras))
import runpy, torch
before = set(sys.modules)
import layerwise
assert not {"psutil", "filelock"} & (set(sys.modules) - before), "they slow the import down"
layerwise.Regressor([1, 2, 1]).pretrain(([[0], [1]], [0, 1]), epochs=1).to_torch()
for name in "plots", "sklearn":
    try:
        getattr(layerwise, name)
    except ImportError as error:
        print(error)
sys.argv[1:] = ["--version"]
runpy.run_module("layerwise", run_name="__main__")
"""


def test_the_core_needs_no_extra_and_the_rest_names_its_own():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    plots, sklearn, version = printed.splitlines()
    assert plots.endswith('pip install "layerwise[plots]"')
    assert sklearn.endswith('pip install "layerwise[sklearn]"')
    assert version.startswith("layerwise 0.")
