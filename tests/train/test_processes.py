"""Workers, as users' scripts and commands start them. Each test has a process of its own."""

import subprocess
import sys

import pytest
import torch
from support import finish, image_folder, start, table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

# It has no main guard, and its annotations name what only a type checker imports.
SCRIPT = """
import dataclasses, os, pathlib, sys, threading, typing
import torch, hatchrun, config
if typing.TYPE_CHECKING:
    from jaxtyping import Float

print("the script ran")

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(256, 1024), torch.nn.Linear(1024, 2)

    def forward(self, x: Float[torch.Tensor, "*batch 16 16"]) -> Float:
        if self.training and len(x) > 2:
            parent = "fork" if os.getppid() == SCRIPT_PID else "forkserver"
            pathlib.Path("trained by").write_text("caller" if os.getpid() == SCRIPT_PID else parent)
        return self.b(self.a(x.flatten(1)).relu())

@dataclasses.dataclass
class Data:
    x: Float
    handle: object = None

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        return config.SCALE * self.x[row], int(self.x[row, 0, 0] > 0)

SCRIPT_PID = os.getpid()
torch.manual_seed(0)
data = Data(torch.randn(1000, 16, 16))
(data.x @ data.x).sum()  # starts OpenMP's threads
if "thread" in sys.argv:
    threading.Thread(target=threading.Event().wait, daemon=True).start()
if "changed" in sys.argv:
    config.SCALE, data.x = 2, data.x / 2
if "handle" in sys.argv:
    data.handle = threading.Lock()
ensemble = hatchrun.fit(Net(), data, "deep_ens", 2, 5, device="cpu", precision="fp32")
torch.save(ensemble.state_dict(), "weights.pt")
"""


def run_script(folder, *arguments):
    (folder / "config.py").write_text("SCALE = 1")
    (folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-W", "always::DeprecationWarning", "script.py", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "the script ran\n"), done.stderr
    return (folder / "trained by").read_text(), torch.load(folder / "weights.pt"), done.stderr


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run_script(tmp_path_factory.mktemp("plain"))


def test_a_script_without_threads_forks_its_workers(plain):
    assert plain[0] == ("forkserver" if torch.cuda.is_available() else "fork")
    assert plain[2] == ""


def test_a_forked_worker_can_use_several_threads_after_its_parent_has():
    script = """
import torch
from hatchrun.utils import processes

def total():
    torch.set_num_threads(2)
    return torch.ones(10**7).exp().sum().item()

expected = total()
process, connection = processes.start("fork", lambda connection: connection.send(total()))
answered = connection.poll(100)
process.kill()
assert answered and connection.recv() == expected == total()
"""
    subprocess.run([sys.executable, "-W", "error::DeprecationWarning", "-c", script], check=True)


def test_a_script_with_a_thread_is_not_forked(plain, tmp_path):
    trained_by, weights, said = run_script(tmp_path, "thread")
    assert (trained_by, said) == ("forkserver", "")
    torch.testing.assert_close(weights, plain[1], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("argument", "reason"), [("handle", "cannot be pickled"), ("changed", "gives other values")]
)
def test_what_can_be_neither_forked_nor_copied_trains_in_the_caller(
    plain, tmp_path, argument, reason
):
    trained_by, weights, said = run_script(tmp_path, "thread", argument)
    assert trained_by == "caller"
    assert reason in said
    torch.testing.assert_close(weights, plain[1], rtol=0, atol=0)


# A matrix outside any layer makes hatchrun count multiply-adds with code that needs torch._dynamo.
ADDS_A_MATRIX = """
import torch
from hatchrun.methods import Method, Plan

class Biased(Method):
    def plan(self, planner: Planner):
        return Plan([planner.independent(index) for index in range(planner.size)])

    def build(self, model, head):
        model.biases = torch.nn.Parameter(torch.zeros(3, 10))
        model.register_forward_hook(lambda module, _, logits: logits + module.biases.mean(0))
        return model
"""


def test_a_worker_may_be_the_first_to_import_dynamo(tmp_path):
    (tmp_path / "mine.py").write_text(ADDS_A_MATRIX)
    _, said = finish(start("method.name=mine.py:Biased", "output_dir=o", cwd=tmp_path))
    assert table(tmp_path / "o").acc.item() > 0.9
    assert [line for line in said.splitlines() if "trained:" not in line] == []


def test_a_command_that_has_imported_dynamo_ends_quietly(tmp_path):
    image_folder(tmp_path / "photos")
    typed = "task.path=photos", "task.model=timm/test_vit", "task.image_size=32", "--plan"
    out, said = finish(start("task=folder", *typed, cwd=tmp_path))
    assert (out.splitlines()[-1].partition(":")[0], said) == ("Device", "")


def test_a_file_that_the_users_code_leaves_open_is_written_on_exit(tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch, torch._dynamo\n"
        "(LOG := open('log.txt', 'w')).write('loaded')\n"
        "def build(): return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))"
    )
    typed = "task.model=net.py:build", "method=vanilla", "--plan"
    assert finish(start(*typed, cwd=tmp_path))[1] == ""
    assert (tmp_path / "log.txt").read_text() == "loaded"
