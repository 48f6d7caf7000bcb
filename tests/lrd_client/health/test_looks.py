"""Real training in this process, judged by looks alone unless a test records a loss."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lrd import Refused
from lrd._health import learning
from lrd_client import attach
from lrd_client._features.looks import schedule, tensors
from support import healthy_runs


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    """The rules count updates alone, and a look comes every 40 of them, however busy the machine is."""

    def decide(self, step, group):
        self.step = step + min(max(3 * step, 4), 40)
        return True

    monkeypatch.setattr(learning, "_SECONDS", 0.0)
    monkeypatch.setattr(schedule.Schedule, "decide", decide)


class Job:
    def __init__(self, model=None, make=None, records=False, **options):
        torch.manual_seed(0)
        self.model = model or nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
        self.optimizer = (make or (lambda weights: torch.optim.AdamW(weights, 0.01)))(self.model.parameters())
        self.truth, self.records = torch.randn(8, 4), records
        self.hook = attach(self.optimizer, run="job", **options)

    def loss(self):
        inputs = torch.randn(32, 8)
        outputs = self.model(inputs.to(next(self.model.parameters()).dtype))
        return F.cross_entropy(outputs.float(), (inputs @ self.truth + torch.randn(32, 4)).argmax(1))

    def train(self, updates, change=lambda loss: loss, after_backward=lambda: None):
        for _ in range(updates):
            self.optimizer.zero_grad()
            (loss := change(self.loss())).backward()
            after_backward()
            self.optimizer.step()
            if self.records:
                self.hook.record(loss=loss)
        return self

    def scaled(self, scaler, passes, change=lambda loss: loss):
        for _ in range(passes):
            self.optimizer.zero_grad()
            scaler.scale(change(self.loss())).backward()
            scaler.step(self.optimizer)
            scaler.update()
        return self


def monitor(hook):
    (health_monitor := hook._session.shared_state.health_monitor).catch_up()
    return health_monitor


def found(hook):
    return [finding for finding in monitor(hook).verdict[1] if finding.event != "spike"]


def events(hook):
    return [finding.event for finding in found(hook)]


def test_looks_change_no_bit_and_draw_no_random_number():
    ends = []
    for watch in True, False:
        job = Job(watch=watch).train(100)
        assert monitor(job.hook).seen == ("weights finite and moving" if watch else "")
        job.hook.close()
        ends.append([*job.model.parameters(), torch.get_rng_state()])
    assert all(map(torch.equal, *ends))


def test_watch_takes_only_true_or_false():
    with pytest.raises(Refused, match="watch must be True or False"):
        Job(watch="all")


def test_nan_in_one_tensor_is_named_and_its_mending_is_told():
    model = nn.Sequential(nn.Linear(8, 4))
    model.spare = nn.Parameter(torch.ones(3))
    job = Job(model).train(20)
    model.spare.data[1] = math.nan
    (finding,) = found(job.train(45).hook)
    assert (finding.event, finding.evidence.tensor, finding.evidence.ranks) == ("non_finite", "spare", ())
    assert "scale" not in finding.message
    model.spare.data[1] = 0
    assert events(job.train(45).hook) == ["non_finite", "recovered"]


def test_nan_in_the_last_update_is_seen_at_close_and_blames_no_tensor():
    job = Job().train(20).train(1, lambda loss: loss * math.nan)
    job.hook.close()
    (finding,) = found(job.hook)
    assert (monitor(job.hook).verdict[0], finding.evidence.tensor) == ("non_finite", None)


def test_the_advice_for_nan_names_the_last_good_save():
    job = Job(records=True, actions={"save": lambda: "last.pt"}).train(36)
    job.hook._session.request_action("save")
    job.train(1).hook.run_actions()
    (finding,) = found(job.train(4).train(30, lambda loss: loss * math.nan).hook)
    assert "resume from last.pt, saved at step 37" in finding.message


def test_a_leap_is_a_divergence_only_with_a_rising_loss():
    job = Job(records=True)
    job.model.spare = nn.Parameter(torch.ones(3))
    job.optimizer.add_param_group({"params": [job.model.spare]})
    job.train(200).model.spare.data[0] = 3e4
    assert events(job.train(100).hook) == []
    job = Job(records=True).train(200)
    job.model[2].weight.data[0, 0] = 3e4
    (finding,) = found(job.train(45).hook)
    assert (finding.event, finding.evidence.tensor) == ("diverged", "2.weight")
    assert finding.evidence.numbers["largest"] == pytest.approx(3e4, rel=0.01)
    job.hook.new_stage("it was meant")
    assert (events(job.hook), monitor(job.hook).verdict[0]) == (["diverged", "recovered"], "ok")


def test_a_divergence_says_what_came_before_it():
    job = Job(records=True).train(300)
    checkpoint = copy.deepcopy(job.optimizer.state_dict())
    job.hook.set(20, force=True)
    finding, *_ = found(job.train(120).hook)
    assert (finding.event, finding.evidence.before) == (
        "diverged",
        "`set 20 --force` was applied at step 300",
    )
    job.hook.close()
    job = Job(records=True)
    job.optimizer.load_state_dict(checkpoint)
    (finding,) = found(job.train(120, lambda loss: loss + 5).hook)
    assert "the resume at step 300 loaded the model's weights" in finding.message
    assert "scale" not in finding.message


def set_rate(job, rate):
    job.optimizer.param_groups[0]["lr"] = rate


@pytest.mark.parametrize(
    ("words", "breaks"),
    [
        ("every gradient has been 0", lambda job: job.train(200, lambda loss: loss * 0)),
        ("has a gradient", lambda job: job.train(200, after_backward=job.optimizer.zero_grad)),
        ("the rate is 0", lambda job: job.train(200, after_backward=lambda: set_rate(job, 0.0))),
    ],
)
def test_updates_that_do_nothing_are_told_within_200_and_so_is_their_end(words, breaks):
    job = breaks(Job().train(56))
    (finding,) = found(job.hook)
    assert finding.event == "not_learning"
    assert words in finding.message
    set_rate(job, 0.01)
    assert events(job.train(45).hook) == ["not_learning", "recovered"]


def test_a_rate_too_small_to_move_a_weight_is_not_learning():
    (finding,) = found(Job(make=lambda weights: torch.optim.SGD(weights, 1e-15)).train(200).hook)
    assert "no weight has moved since step 0" in finding.message


def test_an_optimizer_that_holds_a_copys_weights_is_told_once_the_seconds_have_passed_too(monkeypatch):
    monkeypatch.setattr(learning, "_SECONDS", 1000.0)
    job = Job()
    job.model = copy.deepcopy(job.model)
    assert (events(job.train(200).hook), monitor(job.hook).seen) == ([], "weights finite, and not moving")
    monkeypatch.setattr(learning, "_SECONDS", 0.0)
    assert events(job.train(45).hook) == ["not_learning"]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("healthy", [0, 56])
def test_a_scaler_that_skips_every_update_is_not_learning(fused, healthy):
    job = Job(make=lambda weights: torch.optim.AdamW(weights, 0.01, fused=fused))
    scaler = torch.amp.GradScaler("cpu")
    job.scaled(scaler, healthy).scaled(
        scaler, 200, lambda loss: loss + (job.model[2].bias * 0).abs().sqrt().sum()
    )
    (finding,) = found(job.hook)
    assert (finding.event, finding.evidence.tensor) == ("not_learning", "2.bias")
    assert "has been skipped" in finding.message
    assert fused or job.hook._session.shared_state.skipped >= 199


def test_bfloat16_weights_that_never_move_get_one_note():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4)).bfloat16()
    job = Job(model, lambda weights: torch.optim.AdamW(weights, 5e-4)).train(400)
    (note,) = monitor(job.hook).events
    assert (note.event, events(job.hook)) == ("note", [])
    assert "move 1.weight (1 of 6 tensors)" in note.message


def test_a_tensor_that_cannot_be_read_costs_only_the_looks(monkeypatch):
    monkeypatch.setattr(tensors, "_Sums", None)
    job = Job().train(10)
    assert job.hook.step_count == 10
    assert monitor(job.hook).seen.startswith("the weights cannot be looked at")


def rare_advantages():
    job = Job()
    return job.train(600, lambda loss: loss * (job.hook.step_count % 97 == 3))


def rate_zero_by_command():
    job = Job().train(20)
    job.hook.set(0)
    return job.train(300)


def warm_up_and_decay():
    job = Job(nn.Sequential(nn.Linear(8, 4)).bfloat16())
    return job.train(
        600, after_backward=lambda: set_rate(job, 0.01 * math.sin(job.hook.step_count / 191) ** 8)
    )


def first_skips():
    job = Job()
    return job.scaled(torch.amp.GradScaler("cpu", 2.0**127), 250, lambda loss: loss * 1e4)


def converged():
    job = Job(nn.Linear(8, 1), lambda weights: torch.optim.SGD(weights, 0.2))
    inputs = torch.randn(32, 8)
    job.loss = lambda: F.mse_loss(job.model(inputs), inputs.sum(1, True) + 1)
    return job.train(600)


def sparse_embeddings():
    job = Job(nn.Embedding(5000, 4, sparse=True), lambda weights: torch.optim.SparseAdam(list(weights)))
    job.loss = lambda: job.model(torch.randint(5000, (2,))).square().sum()
    return job.train(300)


def experts_in_turn():
    job = Job(nn.ModuleList(nn.Linear(8, 4) for _ in range(8)))
    job.loss = lambda: job.model[job.hook.step_count // 200 * 3](torch.randn(4, 8)).square().mean()
    return job.train(600)


def a_mask_of_infinities():
    job = Job(nn.Linear(8, 4))
    job.model.bias.data[3] = -math.inf
    job.loss = lambda: F.cross_entropy(job.model(torch.randn(4, 8)), torch.zeros(4, dtype=torch.long))
    return job.train(100)


def gradients_made_after_before_step():
    job = Job(manual=True)
    for _ in range(300):
        job.optimizer.zero_grad(set_to_none=False)
        job.hook.before_step()
        job.loss().backward()
        job.optimizer.step()
        job.hook.after_step()
    return job


@pytest.mark.parametrize(
    "kind",
    [
        rare_advantages,
        rate_zero_by_command,
        warm_up_and_decay,
        first_skips,
        converged,
        sparse_embeddings,
        experts_in_turn,
        a_mask_of_infinities,
        gradients_made_after_before_step,
    ],
)
def test_a_healthy_run_raises_nothing(kind):
    hook = kind().hook
    hook.close()
    assert (events(hook), monitor(hook).seen[:14]) == ([], "weights finite")


def watched(name):
    """The closed hook of one kind of run."""
    hooks = []

    def guard(model, optimizers):
        hooks.append(attach(optimizers, run="healthy"))
        return hooks[0].record

    torch.manual_seed(0)
    healthy_runs.KINDS[name](guard)
    hooks[0].close()
    return hooks[0]


# In these the script itself raises the loss over tenfold. That is `diverged` unless it announces a new stage.
WRITES_THAT_RAISE_THE_LOSS = {"classes are masked": "2.bias", "a codebook is filled from the data": "codes"}
CALM = [
    name
    for name in healthy_runs.KINDS
    if "targets that grow" not in name and name not in WRITES_THAT_RAISE_THE_LOSS
]


@pytest.mark.trainers
@pytest.mark.parametrize("name", CALM)
def test_looks_find_nothing_in_any_healthy_kind_of_training(name):
    hook = watched(name)
    by_loss_alone = {"loss", "usual_loss", "since"}
    assert [f for f in found(hook) if f.evidence and set(f.evidence.numbers) - by_loss_alone] == []
    assert monitor(hook).seen.startswith("weights finite")


@pytest.mark.trainers
@pytest.mark.parametrize(("name", "tensor"), WRITES_THAT_RAISE_THE_LOSS.items())
def test_a_write_that_raises_the_loss_is_named_as_the_cause(name, tensor):
    assert [f.evidence.tensor for f in found(watched(name)) if f.event == "diverged"] == [tensor]
