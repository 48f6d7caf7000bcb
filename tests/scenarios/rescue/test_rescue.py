"""A rescue as an operator meets it: through a real daemon, `lrctl`, an export, and two ranks."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.nn.utils import prune

import lrd
from lrd_client import EMA
from support.daemon import lrctl
from support.patient import Patient, same
from support.torchrun import torchrun
from support.trainer import receive
from support.waiting import until
from support.webhook import script


def too_fast(run):
    """Its script has a rate that is 200 times too high from step 110 to 129."""
    plain = run.loss

    def loss():
        run.optimizers[0].param_groups[0]["lr"] = 2 if 110 <= run.passes < 130 else 0.01
        return plain()

    run.loss = loss
    return run


def test_every_act_is_on_record_and_an_export_replays_them_all(stopped_daemon, tmp_path):
    notices = tmp_path / "notices"
    daemon = stopped_daemon.start("--on-event", script(tmp_path / "keep", f"cat >> {notices}"))

    def patient(**options):
        run = Patient(nan=[30], corrupt=[70], **options)
        run.ema = EMA(run.model, 0.9, optimizer=run.optimizers)
        return too_fast(run)

    run = patient().train_to(200)
    until(lambda: daemon.control.status().step == 200)
    oldest, *_, newest = daemon.control.status().snapshots
    assert f"can rewind up to {200 - oldest} steps" in lrctl("status").stdout

    daemon.control.rewind(steps=1, at=201, wait=False)
    until(lambda: run.hook._session.connection.override_set.actions)
    run.train_to(220).hook.close()
    until(lambda: daemon.control.status().state == "finished")
    acts = [
        (e.event, e.step, e.to_step) for e in daemon.control.history() if e.event in ("skipped", "rewound")
    ]
    first, *by_rate, last = (act[1:] for act in acts if act[0] == "rewound")
    assert (first, last) == ((76, 50), (201, newest))
    assert {to_step for _, to_step in by_rate} == {85}
    assert acts[0] == ("skipped", 30, None)
    history = lrctl("history").stdout
    cut = "scale 0.005"
    for words in "back to step 50: the loss rose from", "8 updates were withheld", cut, "via rescue":
        assert words in history
    watched = lrctl("watch", COLUMNS="200").stdout
    for words in "back to step 50: the loss rose from", "a gradient was not finite", cut:
        assert words in watched
    until(lambda: notices.exists() and notices.read_text().count("\n") >= 4)
    told = {(notice["event"], notice["via"]) for notice in map(json.loads, notices.read_text().splitlines())}
    assert {("skipped", None), ("rewound", None), ("applied", "rescue")} <= told

    (export := tmp_path / "export.json").write_text(lrctl("export").stdout)
    assert same(patient(replay=export).train_to(220).state(), run.state())
    # The record decides, and not the policy: with no accident and other snapshots, it comes out the same.
    assert same(too_fast(Patient(replay=export, rescue={"every": 7})).train_to(220).weights(), run.weights())
    with pytest.raises(lrd.Refused, match=r"rescue=Rescue\(model\)"):
        Patient(replay=export, rescue=False)
    with pytest.raises(lrd.Refused, match="at step 50 or earlier"):
        Patient(replay=export, start_step=60)


def test_an_export_replays_a_rewind_to_the_step_of_a_resume(daemon, tmp_path):
    first = Patient(nan=[30]).train_to(60)
    model, optimizer = copy.deepcopy([first.model.state_dict(), first.optimizers[0].state_dict()])
    first.corrupt = [62]  # the resume undoes this rewind
    first.train_to(90).hook.close()

    run = Patient(corrupt=[64])
    run.model.load_state_dict(model)
    run.optimizers[0].load_state_dict(optimizer)
    run.passes = 60
    run.train_to(100).hook.close()
    until(lambda: (status := daemon.control.status()).state == "finished" and status.step == 100)
    assert [e.to_step for e in daemon.control.history(surviving=True) if e.event == "rewound"] == [60]
    (export := tmp_path / "export.json").write_text(json.dumps(daemon.control.export()))
    assert same(Patient(nan=[30], corrupt=[64], replay=export).train_to(100).state(), run.state())


def test_a_rewind_by_hand_is_confirmed_also_in_a_pause(daemon):
    run = Patient(rescue={"automatic": False, "every": 10, "snapshots": 2})
    weights = {step: run.train_to(step).weights() for step in (20, 30)}
    run.train_to(35).hook.run_actions()
    until(lambda: daemon.control.status().step == 35)
    assert not daemon.control.rewind(steps=15, dry_run=True).notes
    assert "only 15 steps back, not 16" in daemon.control.rewind(steps=16, dry_run=True).notes[0]
    daemon.control.rewind(steps=1, wait=False, request_id="first")
    until(lambda: run.hook._session.connection.override_set.actions)
    assert same(run.train_to(36).weights(), weights[30])
    reply = daemon.control.rewind(steps=1, request_id="first")
    assert (reply.outcome, reply.step, reply.to_step) == ("done", 36, 30)
    assert not any("steps back" in note for note in reply.notes)

    daemon.control.pause(wait=False)
    until(lambda: "pause" in [action.name for action in run.hook._session.connection.override_set.actions])
    with ThreadPoolExecutor() as pool:
        paused = pool.submit(run.hook.run_actions)
        until(lambda: daemon.control.status().health == "paused")
        answer = lrctl("rewind", "--force", "--json")
        daemon.control.unpause()
        paused.result()
    assert (answer.returncode, json.loads(answer.stdout)["to_step"]) == (0, 20)
    assert "only 16 steps back, not 100" in json.loads(answer.stdout)["notes"][0]
    assert same(run.weights(), weights[20])
    with pytest.raises(lrd.Refused, match="--steps"):
        daemon.control.rewind(steps=-1)

    plain = Patient(rescue=False, run="plain").train_to(1)
    until(lambda: len(daemon.control.runs()) == 2)
    refusal = lrctl("rewind", "--run", "plain")
    assert (refusal.returncode, plain.hook.step_count) == (1, 1)
    assert "rescue=Rescue(model)" in refusal.stderr


def test_a_cut_holds_over_a_signal_files_set_and_shows_as_rescues(daemon, tmp_path):
    def patient(**options):
        return Patient(lambda weights: torch.optim.SGD(weights, 0.02), **options)

    run = patient().train_to(100)
    until(daemon.control.runs)
    receive(run.hook, lambda: daemon.signal_file().write_text("set 1.6 --force\n"))
    assert run.train_to(300).is_well()
    assert 0.02 < run.hook.lr < 0.5
    status = until(lambda: (status := daemon.control.status()).step == 300 and status)
    assert (status.source, daemon.control.runs()[0].source) == ("rescue", "rescue")
    assert [(one.via, one.state) for one in status.overrides] == [("file", "active"), ("rescue", "active")]
    assert "by rescue" in lrctl("status").stdout

    receive(run.hook, lambda: daemon.signal_file().write_text("set 0.03\n"))
    assert run.train_to(310).hook.lr == 0.03
    receive(run.hook, daemon.signal_file().unlink)
    assert run.train_to(320).hook.lr == 0.02
    run.hook.close()
    until(lambda: daemon.control.status().state == "finished")
    (export := tmp_path / "export.json").write_text(lrctl("export").stdout)
    assert same(patient(replay=export).train_to(320).state(), run.state())


def test_cuts_do_not_pile_up_over_resumes_and_end_with_the_line_that_caused_them(daemon):
    def resumed(earlier=None):
        saved = earlier and copy.deepcopy([earlier.model.state_dict(), earlier.optimizers[0].state_dict()])
        run = Patient(lambda weights: torch.optim.SGD(weights, 0.02))
        if earlier:
            run.model.load_state_dict(saved[0])
            run.optimizers[0].load_state_dict(saved[1])
            run.passes = earlier.passes
        return run

    def ended(run):
        run.hook.close()
        until(lambda: daemon.control.status().state == "finished")
        return run

    run = resumed().train_to(100)
    until(daemon.control.runs)
    receive(run.hook, lambda: daemon.signal_file().write_text("set 1.6 --force\n"))
    cut = run.train_to(300).hook.lr
    assert cut < 0.5
    run = resumed(ended(run))
    assert {run.train_to(step).hook.lr for step in range(301, 330)} == {cut}
    line = daemon.signal_file()
    ended(run)
    line.unlink()
    run = resumed(run)
    until(lambda: run.train_to(run.passes + 1).hook.lr == 0.02)
    assert run.train_to(run.passes + 100).hook.lr == 0.02


@pytest.mark.parametrize(("rescue", "told"), [(True, ["skipped"]), (False, ["spike"])])
def test_one_nan_loss_is_told_once(daemon, rescue, told):
    run = Patient(nan=[60] * rescue, rescue=rescue).train_to(60)
    if not rescue:  # a NaN batch would ruin it
        run.hook.record(loss=torch.nan)
    run.train_to(100).hook.close()
    until(lambda: daemon.control.status().state == "finished")
    assert [event.event for event in daemon.control.history()] == ["started", *told, "finished"]


def test_standing_down_is_an_incident_with_its_evidence(daemon):
    run = Patient().train_to(100)
    plain = run.loss
    run.loss = lambda: plain() + 5 * (run.optimizers[0].state[run.model[3].bias]["step"] > 100)
    run.train_to(500)
    (event,) = until(lambda: [event for event in daemon.control.history() if event.event == "stood_down"])
    assert event.evidence.numbers["loss"] > event.evidence.numbers["usual_loss"] + 4
    assert any("Rescue stood down" in incident.outcome for incident in daemon.control.why())
    assert (run.hook.lr, run.hook.should_stop) == (0.01, False)


@pytest.mark.parametrize("automatic", [True, False])
def test_a_rewind_by_hand_does_not_cross_pruning(daemon, automatic):
    run = Patient(rescue={"automatic": automatic}).train_to(60)
    prune.l1_unstructured(run.model[0], "weight", 0.75)
    until(lambda: run.train_to(80) and daemon.control.status().step == 80)
    receive(run.hook, lambda: daemon.control.rewind(steps=5, wait=False))
    run.train_to(82)
    until(lambda: any(event.event == "rewound" for event in daemon.control.history()))
    assert (run.model[0].weight == 0).float().mean() == 0.75


@pytest.mark.trainers
def test_ranks_skip_and_rewind_together_under_ddp_and_fsdp2(daemon, tmp_path):
    with torchrun(2, Path(__file__).with_name("rescue_script.py"), tmp_path):
        pass
    for kind in "ddp", "fsdp":
        first, second = (torch.load(tmp_path / f"{kind}-{rank}.pt") for rank in range(2))
        assert same(first, second)
        assert same(first["healthy"], first["unguarded"])
        assert same(first["after the NaN"], first["before the NaN"])
        assert same(first["rewound"], first["at 50"])
        assert first["rate"] == 0.01
        assert first["pruned"][0].abs().max() < 5
        assert not first["pruned"][-2][:, :8].any()
        assert "1.weight leapt" in (history := lrctl("history", "--run", kind, COLUMNS="400").stdout)
        assert "on rank 1 only" in history
        incident = next(one for one in daemon.control.why(kind) if one.lost_updates > 1)
        assert (incident.evidence.tensor.removeprefix("module."), incident.evidence.ranks) == (
            "1.weight",
            (1,),
        )
        assert incident.evidence.numbers["largest"] == pytest.approx(3e4, rel=0.01)
        assert incident.evidence.numbers["rewound_updates"] == 26
        assert incident.evidence.numbers["lr"] == pytest.approx(0.01)
        events = [event.event for event in daemon.control.history(kind)]
        assert (events.count("rewound"), events.count("done")) == (3, 1)
