"""Naming, finding, refusing and sharing GPUs. Stand-ins give the answers that torch would give on each."""

from unittest import mock

import pytest
import torch

from harness import hardware, jobs
from harness.bench import spec_of
from harness.cli import reproduce
from harness.errors import InputError
from harness.launch import machines
from harness.rules import RuleRegistry
from harness.runs.records import Attempt
from harness.suites.file import load_suite
from harness.suites.grid import Grid
from harness.training import execution, ranks
from harness.training.ranks import Ranks
from harness.training.weights import build_model
from slurm.job import Interrupted, Job, NodeFault
from tests.in_process import yuriibench
from tests.tiny import as_options, tiny_run

CUDA = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("name", "known_as"),
    [
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100 PCIe"),
        ("nvidia_h100_nvl", "H100 NVL"),
        ("NVIDIA A100-SXM4-40GB", "A100"),
        ("NVIDIA A100 80GB PCIe", "A100"),
        ("NVIDIA B200", "B200"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("AMD Instinct MI300X", "MI300X"),
        ("NVIDIA L40S", "L40S"),
        ("NVIDIA L4", "L4"),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", None),
        ("a100_3g.20gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("", None),
    ],
)
def test_a_gpu_is_known_by_whole_words(name, known_as):
    assert getattr(hardware.identify(name), "name", None) == known_as


@pytest.mark.parametrize(
    ("rocm", "env", "expected"),
    [
        (None, {}, [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}]),
        (
            None,
            {"CUDA_VISIBLE_DEVICES": "2,5"},
            [{"CUDA_VISIBLE_DEVICES": "2"}, {"CUDA_VISIBLE_DEVICES": "5"}],
        ),
        ("7.1", {}, [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "1"}]),
        ("7.1", {"HIP_VISIBLE_DEVICES": "4,6"}, [{"HIP_VISIBLE_DEVICES": "4"}, {"HIP_VISIBLE_DEVICES": "6"}]),
    ],
)
def test_gpus_are_found_through_torch_alone(rocm, env, expected, tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text(
        f"class cuda:\n device_count = lambda: 2\nclass version:\n hip = {rocm!r}\nprint('a banner')"
    )
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {"PYTHONPATH": str(tmp_path), "PATH": "", **env}.items():
        monkeypatch.setenv(name, value)
    assert hardware.visible_gpus() == expected


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(machines, "visible_gpus", lambda: [{"GPU": "2"}, {"GPU": "5"}])


def test_a_workstation_gets_one_run_on_each_gpu_and_tells_runs_that_share_one(two_gpus):
    def slots(jobs, **settings):
        return [slot.gpu for slot in machines.LocalMachine(jobs)._slots([tiny_run(**settings)] * 12)]

    on_gpu = {"exec.device": "cuda"}
    assert slots(None, **on_gpu) == [{"GPU": gpu, hardware.RUNS_PER_GPU: "1"} for gpu in "25"]
    assert slots(3, **on_gpu) == [{"GPU": gpu, hardware.RUNS_PER_GPU: "2"} for gpu in "252"]
    assert not any(slots(None))


def test_reproduce_on_gpus_advises_doctor_until_it_has_passed(two_gpus, tmp_path, monkeypatch):
    monkeypatch.setenv("YURIIBENCH_CACHE", str(tmp_path / "cache"))
    machine = machines.LocalMachine()

    def advice(**changes):
        """The first job stops at once, so nothing needs a GPU."""
        options = as_options({"exec.device": "cuda"} | changes)
        with (
            mock.patch.object(jobs, "train", side_effect=Interrupted),
            mock.patch.object(reproduce.Launch, "conclude", return_value=3),
        ):
            call = yuriibench("reproduce", *options, "--out", tmp_path / "out", code=3)
        return call.err.count("doctor` has not passed")

    largest = max(Grid(load_suite("quick")).expand().planned_runs, key=lambda run: run.parameters)
    assert (advice(), advice(**{"exec.device": "cpu"})) == (1, 0)
    machine.doctor_record.save(largest, 1e14, "a CPU", on_gpu=False)
    assert advice() == 1
    machine.doctor_record.save(largest, 1e14, "NVIDIA A100", on_gpu=True)
    assert advice() == advice(**{"model.layers": 1}) == 0
    assert advice(**{"model.layers": 3}) == advice(**{"exec.compile": False}) == 1
    monkeypatch.setattr("harness.cost.version", lambda package: "another")
    assert advice() == 1


@pytest.fixture
def v100(monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "set_device": None,
        "get_device_name": "Tesla V100",
        "get_arch_list": ["sm_75", "sm_80"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: including_emulation)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def test_a_gpu_that_only_emulates_bf16_is_refused_before_training(v100):
    planned = tiny_run(**{"train.precision": "bf16"})
    with pytest.raises(InputError, match=r"Tesla V100 has no bf16.*train\.precision=float32"):
        execution.choose(planned.execution, None, None, planned.spec, Ranks(device=CUDA), cpus=1)
    ranks.require_precision(tiny_run().spec, CUDA)


def test_a_torch_without_kernels_for_the_gpu_is_refused(v100, monkeypatch):
    def launch(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(InputError, match=r"no kernels for the Tesla V100, only for sm_75, sm_80: install"):
        ranks.open_device("cuda")


@pytest.fixture
def micro_batch_on_gpu(monkeypatch):
    """For the paper's small model, if a sequence keeps 0.5 GB."""
    spec = spec_of("small")
    with torch.device("meta"):
        model = build_model(spec, RuleRegistry())
    monkeypatch.setattr(execution, "_saved_bytes", lambda model, spec, device, sequences: 5e8 * sequences)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 5e8)

    def fit(free=80e9, total=80e9, compiled=True):
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (free, total))
        return execution.fitting_micro_batch(model, spec, CUDA, 1, compiled)

    return fit


def test_the_micro_batch_fits_what_is_free_and_this_runs_share(micro_batch_on_gpu, monkeypatch):
    assert (micro_batch_on_gpu(), micro_batch_on_gpu(free=40e9)) == (96, 54)
    monkeypatch.setenv(hardware.RUNS_PER_GPU, "2")
    assert micro_batch_on_gpu() == 54


def test_a_loss_that_holds_its_logits_never_gets_two_to_the_31_of_them(micro_batch_on_gpu):
    assert micro_batch_on_gpu(free=1e12, total=1e12, compiled=False) == 40 < 2**31 / 1024 / 50_304


def test_a_gpu_that_a_stray_process_has_filled_does_not_set_the_micro_batch(micro_batch_on_gpu):
    for free in (2e9, 6e9, 15e9):
        with pytest.raises(NodeFault, match=r"other processes leave only .* of the GPU's 80\.0 GB"):
            micro_batch_on_gpu(free=free)
    assert micro_batch_on_gpu(free=2e9, total=4e9) == 1  # This GPU is just small, and another would be too.


@pytest.fixture
def gpu(v100, monkeypatch):
    monkeypatch.setattr(torch, "ones", lambda size, device: torch.zeros(size))


NO_MEMORY = [
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.30 GiB."),
    torch.AcceleratorError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
    RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
]


@pytest.mark.parametrize("error", NO_MEMORY, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize(
    ("ours", "runs", "raised", "words"),
    [
        (1e9, 1, NodeFault, "other processes leave only 1.1 GB"),
        (60e9, 1, NodeFault, "other processes leave only 60.1 GB"),
        (78e9, 1, InputError, "lower --set exec.micro_batch_size"),
        (39e9, 2, InputError, "lower --set exec.micro_batch_size"),
    ],
)
def test_a_full_gpu_is_the_nodes_fault_unless_the_run_filled_it(
    error, ours, runs, raised, words, gpu, monkeypatch
):
    monkeypatch.setenv(hardware.RUNS_PER_GPU, str(runs))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1e8, 80e9))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: ours)
    with pytest.raises(raised, match=words), ranks.joined(Job(), "cuda"):
        raise error


@pytest.mark.parametrize("error", NO_MEMORY, ids=lambda error: type(error).__name__)
def test_a_gpu_without_room_for_the_first_tensor_is_the_nodes_fault(error, v100, monkeypatch):
    def launch(*_, **__):
        raise error

    monkeypatch.setattr(torch, "ones", launch)
    with pytest.raises(NodeFault, match="another process has filled it"), ranks.joined(Job(), "cuda"):
        pass


def test_deterministic_mode_is_on_when_nccl_starts_and_a_resumed_run_then_gets_its_own(gpu, monkeypatch):
    started = []

    def start(backend, **_):
        started.append((backend, torch.are_deterministic_algorithms_enabled()))

    monkeypatch.setattr(ranks, "_meet", lambda job: None)
    monkeypatch.setattr(ranks.dist, "init_process_group", start)
    monkeypatch.setattr(ranks.dist, "destroy_process_group", lambda: None)
    planned = tiny_run(**{"exec.micro_batch_size": 1, "exec.compile": False})
    earlier = Attempt("job", "code", hardware="another GPU", execution={"deterministic": False})
    try:
        with ranks.joined(Job(ranks=2), "cuda") as both:
            execution.choose(planned.execution, earlier, None, planned.spec, both, torch.get_num_threads())
            assert not torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert started == [("nccl", True)]
