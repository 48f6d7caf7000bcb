"""Whatever ordinary PyTorch code does to an optimizer still works once a hook is attached."""

import gc
import itertools
import sys
import weakref

import pytest
import torch
from torch.optim import lr_scheduler

from lrd import Refused
from lrd.chain import Chain, Exponential
from lrd_client import attach
from support.trainer import Trainer, measured_step, receive, untouched, weight
from support.waiting import until

HALVING = Chain([Exponential(gamma=0.5)])


def halving(optimizer):
    return lr_scheduler.ExponentialLR(optimizer, 0.5)


def around(optimizer, chain=None, **options):
    run = Trainer(chain=chain, attached=False, **options)
    run.optimizer = optimizer
    run.attach()
    return run


def test_accumulated_gradients_count_as_one_step():
    parameter = weight()
    optimizer = torch.optim.SGD([parameter], lr=1.0)
    hook = attach(optimizer, HALVING)
    for batch in range(1, 13):
        (parameter / 4).sum().backward()
        if batch % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
    assert (hook.step_count, parameter.item()) == (3, -1.75)


@pytest.mark.parametrize(("fused", "counted"), [(False, 0), (True, 1)])
def test_an_update_that_grad_scaler_skips_counts_only_if_the_optimizer_is_fused(daemon, fused, counted):
    parameter, scaler = torch.zeros(1, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([parameter], lr=1.0, fused=fused)
    daemon.signal_file().write_text("0.25 --for 2\n")
    hook = attach(optimizer, run="train")
    for gradient in 1, float("inf"), 1:
        optimizer.zero_grad()
        scaler.scale((parameter * gradient).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (hook.step_count, parameter.item()) == (2 + counted, -1.25 if counted else -0.5)


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_sees_and_sets_the_users_own_rate(daemon, by_keyword):
    run = Trainer()
    run.update()
    run.send(daemon.control.scale, 0.5)
    group, seen = run.optimizer.param_groups[0], []

    def closure():
        seen.append(group["lr"])
        group["lr"] /= 4
        return 7

    def step():
        assert (run.optimizer.step(closure=closure) if by_keyword else run.optimizer.step(closure)) == 7

    assert [measured_step(run.optimizer, step) for _ in range(2)] == [[0.1 / 8], [0.1 / 32]]
    assert (seen, run.hook.lr) == ([0.1, 0.1 / 4], 0.1 / 32)


def test_lbfgs_takes_an_override_as_if_it_were_its_own_rate(daemon):
    def descend(lr, steered):
        point = torch.tensor([-1.0, 2.0], dtype=torch.float64, requires_grad=True)
        optimizer = torch.optim.LBFGS([point], lr=lr, max_iter=4)
        hook = attach(optimizer, run="train") if steered else None

        def closure():
            optimizer.zero_grad()
            (loss := (1 - point[0]) ** 2 + 100 * (point[1] - point[0] ** 2) ** 2).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        assert hook is None or hook.step_count == 3
        return point.tolist()

    daemon.signal_file().write_text("0.25\n")
    assert descend(1.0, steered=True) == descend(0.25, steered=False) != descend(1.0, steered=False)


class Nesting(torch.optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        self.rate_after_inner_step = self.param_groups[0]["lr"]


def test_a_subclass_that_calls_super_makes_one_update(daemon):
    torch.optim.SGD([weight()])  # torch hooks a class when it is first built
    run = around(Nesting([weight()], lr=0.1))
    run.update()
    run.send(daemon.control.scale, 0.5)
    run.update(2)
    assert (run.rates, run.hook.step_count) == ([0.1, 0.05, 0.05], 3)
    assert (run.optimizer.rate_after_inner_step, run.optimizer.param_groups[0]["lr"]) == (0.05, 0.1)


class Failing(torch.optim.SGD):
    error = None

    def step(self, closure=None):
        if self.error:
            raise self.error
        return super().step(closure)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_a_step_that_raises_poisons_neither_the_scheduler_nor_a_checkpoint(daemon, error):
    run = around(Failing([weight()], lr=0.1))
    run.scheduler = halving(run.optimizer)
    run.update()
    run.send(daemon.control.set, 1e-4)
    run.optimizer.error = error
    try:
        run.optimizer.step()
    except error:
        assert run.optimizer.state_dict()["param_groups"][0]["lr"] == 0.05
    run.optimizer.error = None
    run.scheduler.step()
    assert (run.update(), run.hook.step_count) == (1e-4, 2)
    run.send(daemon.control.clear)
    assert run.update() == untouched(halving, 4)[3]


@pytest.mark.parametrize("style", [{"scheduler": halving}, {"chain": HALVING}])
def test_tensor_rates_stay_the_same_objects(daemon, style):
    rates = [torch.tensor(rate, dtype=torch.float64) for rate in (0.25, 1.0)]
    run = Trainer(lr=rates, **style)
    run.update()
    run.send(daemon.control.set, 2.0, duration=2)
    run.update(3)
    assert run.group_rates == [[0.25, 1], [0.5, 2], [0.5, 2], [0.25 / 8, 1 / 8]]
    assert all(group["lr"] is rate for group, rate in zip(run.optimizer.param_groups, rates, strict=True))


@pytest.mark.parametrize("chain", [None, Chain([Exponential(gamma=1.0)])])
def test_groups_that_share_the_default_tensor_can_be_steered_apart(daemon, chain):
    groups = [{"params": [weight()]}, {"params": [weight()]}]
    run = around(torch.optim.SGD(groups, lr=torch.tensor(1.0, dtype=torch.float64)), chain)
    run.update()
    run.send(daemon.control.scale, 0.5, group=0, duration=2)
    run.update(3)
    assert run.group_rates == [[1, 1], [0.5, 1], [0.5, 1], [1, 1]]


def test_a_group_override_that_a_captured_graph_cannot_see_is_reported(daemon):
    groups = [{"params": [weight()], "capturable": True} for _ in range(2)]
    daemon.signal_file().write_text("scale 0.5 --group 1\n")
    run = around(torch.optim.SGD(groups, lr=torch.tensor(1.0)))
    run.hook.before_step()
    run.hook.after_step()
    assert "its own tensor" in daemon.control.status().problems[0]


@pytest.mark.parametrize(("chain", "private_names"), [(None, True), (HALVING, True), (None, False)])
def test_a_compiled_step_is_not_recompiled_for_overrides_or_saves(daemon, monkeypatch, chain, private_names):
    torch.compiler.reset()
    if not private_names:  # as another version of torch might be
        monkeypatch.delattr("torch._dynamo.decorators.skip")
    rate, graphs = torch.tensor(1.0, dtype=torch.float64), []
    run = around(torch.optim.Adam([weight()], lr=rate, betas=(0.0, 0.0), eps=0), chain)
    parameter = run.optimizer.param_groups[0]["params"][0]
    parameter.grad = torch.ones_like(parameter)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    @torch.compile(backend=backend)
    def step():
        run.optimizer.step()
        run.hook.record_loss(parameter.sum())

    def update():
        parameter.detach().zero_()
        step()
        return -parameter.item()

    for _ in range(3):
        update()
    compiled = len(graphs)
    assert compiled
    for change in range(1, 21):
        run.send(daemon.control.set, change / 64)
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert update() == change / 64
        run.save()
    run.send(daemon.control.clear)
    assert update() == (0.5**23 if chain else 1)
    assert len(graphs) == compiled
    traced = [code() for code in torch._dynamo.convert_frame.input_codes.seen]
    ours = [code.co_name for code in traced if code and "lrd_client" in code.co_filename]
    # torch 2.6 also looks at a trace function, and finds nothing in it to compile.
    assert [name for name in ours if "record_loss" not in name and name != "no_other_frame"] == []
    assert run.optimizer.param_groups[0]["lr"] is rate


def test_two_optimizers_are_steered_apart(daemon):
    generator, critic = Trainer(run="generator"), Trainer(run="critic")
    generator.update()
    critic.update()
    critic.send(daemon.control.set, 0.02, run="critic")
    assert (generator.update(), critic.update()) == (0.1, 0.02)


class Unhookable:
    def __init__(self):
        self.param_groups, self.state = [{"params": [weight()], "lr": 0.1}], {}

    def step(self):
        for group in self.param_groups:
            group["params"][0].detach().sub_(group["lr"])


def test_an_optimizer_that_cannot_be_hooked_fails_at_attach_and_the_remedy_works(daemon):
    optimizer = Unhookable()
    with pytest.raises(Refused, match="manual=True"):
        attach(optimizer)
    hook = attach(optimizer, manual=True)

    def step():
        hook.before_step()
        optimizer.step()
        hook.after_step()

    assert measured_step(optimizer, step) == [0.1]
    receive(hook, lambda: daemon.control.scale(0.5, wait=False))
    assert [measured_step(optimizer, step) for _ in range(2)] == [[0.05], [0.05]]
    assert (hook.step_count, optimizer.param_groups[0]["lr"]) == (3, 0.1)


def test_manual_calls_around_a_hooked_step_count_once():
    run = Trainer(chain=HALVING)
    for _ in range(3):
        run.hook.before_step()
        run.update()
        run.hook.after_step()
    assert (run.rates, run.hook.step_count) == ([0.1, 0.05, 0.025], 3)


def test_a_wrapper_is_looked_through():
    run = Trainer(attached=False)
    attach(type("Wrapper", (), {"optimizer": run.optimizer})(), HALVING)
    assert run.update(2) == 0.05


def test_a_scheduler_made_after_attach_works_without_a_warning(daemon, recwarn):
    run = Trainer()
    run.scheduler = halving(run.optimizer)
    run.update()
    run.send(daemon.control.scale, 0.5)
    assert (run.update(), len(recwarn)) == (0.025, 0)


def test_a_scheduler_stepped_from_an_earlier_post_hook_never_sees_an_override(daemon):
    run = Trainer(attached=False)
    scheduler = halving(run.optimizer)
    run.optimizer.register_step_post_hook(lambda *_: scheduler.step())
    daemon.signal_file().write_text("scale 0.5\n")
    run.attach()
    run.update(3)
    assert run.rates == [0.05, 0.025, 0.0125]


def test_a_rate_written_in_the_middle_of_a_step_is_reported(daemon):
    daemon.signal_file().write_text("0.02\n")
    run = Trainer()
    run.optimizer.register_step_pre_hook(lambda optimizer, *_: optimizer.param_groups[0].update(lr=0.07))
    assert run.update() == 0.07
    assert "may not have used the override" in daemon.control.status().problems[0]


@pytest.mark.parametrize("groups", [1, 3])
def test_a_save_or_an_interrupt_at_any_line_of_a_step_keeps_the_users_rate(daemon, groups):
    daemon.signal_file().write_text("0.02\n")
    run, saved = Trainer(lr=[0.1] * groups), set()
    run.update(2)
    for fatal_line in itertools.count(1):
        lines = itertools.count(1)

        def at_each_line(frame, event, argument):
            if event == "line" and "lrd_client/_step/" in frame.f_code.co_filename:
                saved.update(group["lr"] for group in run.optimizer.state_dict()["param_groups"])
                if next(lines) == fatal_line:  # noqa: B023
                    raise KeyboardInterrupt
            return at_each_line

        sys.settrace(at_each_line)
        try:
            run.optimizer.step()
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert {group["lr"] for group in run.optimizer.param_groups} == {0.1}
        assert run.update() == 0.02
    assert fatal_line > 20
    assert saved == {0.1}


class Sharpness(torch.optim.Optimizer):
    """As SAM wrappers are: it shares its groups with a base optimizer, and its own `step` goes unused."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.base_optimizer = torch.optim.SGD(self.param_groups)
        self.param_groups = self.base_optimizer.param_groups


def test_a_wrapper_that_steps_only_its_base_optimizer_is_steered_and_saved():
    run = around(Sharpness([weight()]), HALVING)
    assert [measured_step(run.optimizer, run.optimizer.base_optimizer.step) for _ in "12"] == [[0.1], [0.05]]
    assert Trainer(chain=HALVING, attached=False).load(run.save()).attach().step_count == 2


def test_a_group_added_with_no_rate_follows_the_chains_own_peak():
    run = around(torch.optim.SGD([weight()]), Chain([Exponential(gamma=0.5)], lr=1e-5))
    run.update()
    run.optimizer.add_param_group({"params": [weight()]})
    run.update()
    assert run.group_rates[-1] == [5e-6, 5e-6]


def test_a_group_put_in_anothers_place_brings_its_own_base_and_a_doubtful_one_is_named(caplog):
    run = Trainer(lr=[1.0, 0.5], chain=HALVING)
    run.update(2)
    run.optimizer.param_groups.pop()
    run.optimizer.add_param_group({"params": [weight()], "lr": 0.125})
    run.update()
    run.optimizer.param_groups = [dict(group) for group in run.optimizer.param_groups]
    run.update()
    assert run.group_rates[2:] == [[1 / 4, 1 / 32], [1 / 8, 1 / 64]]
    assert "base rate is 1.25e-01" in caplog.text
    assert "overrules" not in caplog.text


def test_an_integer_tensor_is_refused():
    with pytest.raises(Refused, match="integer tensor"):
        Trainer(lr=torch.tensor(1))


def test_a_group_that_is_removed_is_followed(daemon):
    run = Trainer(lr=[0.01, 0.1], chain=HALVING)
    run.update()
    del run.optimizer.param_groups[0]
    run.update()
    later = Trainer(chain=HALVING).load(run.save())
    assert (run.group_rates[-1], later.update()) == ([0.05], 0.025)


@pytest.mark.parametrize("name", [n for n in torch.optim.__all__ if n[0].isupper() and n != "Optimizer"])
def test_every_optimizer_of_torch_takes_an_override_as_its_own_rate(daemon, name):
    def train(lr, steered):
        layer = torch.nn.Embedding.from_pretrained(torch.eye(3), freeze=False, sparse=name == "SparseAdam")
        optimizer = getattr(torch.optim, name)(layer.parameters(), lr=lr)
        if steered:
            attach(optimizer, run="train")

        def closure():
            optimizer.zero_grad()
            (loss := (layer(torch.tensor([0, 2])) - 3).square().sum()).backward()
            return loss

        for _ in range(3):
            optimizer.step(closure)
        return layer.weight.tolist()

    daemon.signal_file().write_text("0.003\n")
    assert train(0.01, steered=True) == train(0.003, steered=False)


def test_a_hook_keeps_neither_its_optimizer_nor_a_graph_alive(daemon):
    run = Trainer()
    run.update()
    run.send(daemon.control.scale, 0.5)
    run.update()
    loss = run.optimizer.param_groups[0]["params"][0].sum()
    run.hook.record_loss(loss)
    hook, references = run.hook, [weakref.ref(run.optimizer), weakref.ref(loss)]
    del run, loss
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    until(lambda: daemon.control.status().state == "finished")
    hook.close()
    assert (hook.step_count, hook.lr) == (2, 0.05)


def test_a_closed_hook_lets_go(daemon):
    run = Trainer()
    with run.hook:
        run.update()
        run.send(daemon.control.scale, 0.5)
        run.update()
    assert (run.update(), run.hook.step_count) == (0.1, 2)
