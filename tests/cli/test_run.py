"""`compile-explorer run`, on scripts that know nothing of us."""

import re
import signal
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.slow
MODEL = """
import sys, torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(x).tanh()

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

torch.manual_seed(0)
model = Net()
"""
RUN = ["-m", "compile_explorer", "run"]
REGIONAL = ["--plan", "regional", "--backend", "eager"]


def python(folder, source, *words):
    (folder / "train.py").write_text(MODEL + textwrap.dedent(source))
    command = [sys.executable, *words]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, check=False)


def test_arguments_output_and_exit_code_are_the_scripts(tmp_path):
    source = """
    import atexit, os, pickle, threading, time
    print(sys.argv, __name__, os.path.basename(__file__), sys.path[0] == os.getcwd())
    for _ in range(3):
        print(model(torch.ones(2, 8)).sum().item())
    threading.Thread(target=lambda: (time.sleep(0.2), model(torch.ones(2, 8)))).start()
    atexit.register(lambda: print(type(pickle.loads(pickle.dumps(model)))))
    os.chdir("/")
    sys.exit(7)
    """
    arguments = ["train.py", "--strict", "--plan", "x", "-m", "--help", "--", "$a b"]
    ran = python(tmp_path, source, *RUN, *REGIONAL, "--strict", "--report", "run.html", *arguments)
    assert (ran.returncode, ran.stdout) == (7, python(tmp_path, source, *arguments).stdout)
    assert "Net: 4 steps" in ran.stderr
    assert "3 of 3 ran compiled (eager)" in ran.stderr
    assert "its first call" in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    ("ending", "code", "said"),
    [
        ("raise ValueError('<b>bad batch')", 1, "ValueError: &lt;b&gt;bad batch"),
        ("signal.raise_signal(signal.SIGINT)", -signal.SIGINT, "KeyboardInterrupt"),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM, "SIGTERM"),
    ],
)
def test_the_report_is_written_however_a_module_ends(tmp_path, ending, code, said):
    # A shell's background job ignores Ctrl-C, and so would its children.
    source = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    source += f"model(torch.ones(2, 8)); model(torch.ones(2, 8))\n{ending}"
    ran = python(tmp_path, source, *RUN, "--report", "run.html", "-m", "train")
    assert ran.returncode == code
    assert ran.stderr.count("Traceback") == (code != -signal.SIGTERM)
    assert "compile_explorer/" not in ran.stderr
    assert said in (page := (tmp_path / "run.html").read_text())
    assert "2 steps" in page


def test_strict_finds_the_layers_that_the_scripts_own_compile_leaves_eager(tmp_path):
    source = """
    torch._dynamo.config.recompile_limit = 2
    for layer in model.layers:
        layer.compile(backend="eager", dynamic=False)
    loss = torch.compile(lambda output: output.square().mean(), backend="eager")
    with torch.no_grad():
        for rows in (2, 3, 4):
            loss(model(torch.ones(rows, 8)))
    """
    ran = python(tmp_path, source, *RUN, "--strict", "train.py")
    assert ran.returncode == 3
    assert "--strict: fell back or ran eager: layers.0, layers.1, layers.2\n" in ran.stderr
    assert "size of x in dimension 0 changed" in ran.stderr
    assert "Functions that the program compiled" in ran.stderr


def test_a_plan_that_fits_no_model_lists_what_there_is(tmp_path):
    ran = python(tmp_path, "model(torch.ones(8)); print('done')", *RUN, "--plan", "decoder", "train.py")
    assert (ran.returncode, ran.stdout) == (2, "done\n")
    assert re.search("fits no model.* Net: .*no module 'decoder'.* Its modules: layers", ran.stderr)


@pytest.mark.parametrize(
    "wrap", ["model = DistributedDataParallel(model)", "[*map(fully_shard, [*model.layers, model])]"]
)
def test_under_torchrun_the_report_shows_the_slowest_rank(tmp_path, wrap):
    source = f"""
    import time, torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel
    dist.init_process_group("gloo")
    model.register_forward_hook(lambda *_: time.sleep(0.1 * dist.get_rank()))
    {wrap}
    for _ in range(6):
        model(torch.ones(2, 8)).sum().backward()
    dist.destroy_process_group()
    """
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    local = ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    files = ["--report=run.html", "--save=ok.json"]
    ran = python(tmp_path, source, *torchrun, *local, *RUN, *REGIONAL, "--strict", *files, "train.py")
    assert ran.returncode == 0, ran.stderr
    assert ran.stderr.count("Net (rank 1, the slowest of 2): 6 steps") == 1
    assert re.findall(r"rank \d: The baseline is in", ran.stderr) == ["rank 0: The baseline is in"]
    page = (tmp_path / "run.html").read_text()
    assert ("1 (slowest)" in page, page.count("3 of 3 ran compiled")) == (True, 3)


def test_a_compile_that_the_script_goes_past_is_named(tmp_path):
    source = """
    class Other(nn.Linear): pass
    Net.generate = lambda self, x: self(x)
    torch.compile(Other(8, 8), backend="eager")(torch.compile(model, backend="eager").generate(torch.ones(2, 8)))
    """
    assert "torch.compile had no effect on Net: " in python(tmp_path, source, *RUN, "train.py").stderr


def test_a_plan_that_is_not_linked_says_why_and_a_break_gets_its_remedy(tmp_path):
    source = """
    def forward(self, x):
        return self.linear(x) * x.max().item()
    Block.forward = forward
    model(torch.ones(2, 8))
    """
    said = python(tmp_path, source, *RUN, "--plan", "linked", "--backend", "eager", "train.py").stderr
    summary = " ".join(" ".join(re.findall(r"^\[compile-explorer\](.*)", said, re.MULTILINE)).split())
    assert "Not linked in 1 of its 1 calls" in summary
    assert 'dynamo={"capture_scalar_outputs": True}: traced with that' in summary
