import io
import json
import math
import tracemalloc

import pytest

from lrd._records.logs import Log
from lrd.ctl.main import main
from support.curves import DIVERGING, made_up
from support.files import cli_runner

ROWS = [(500, 2.5, 0.5), (1000, 2.25, 0.75), (1500, 2.0, 1.5)]
ENTRIES = [{"step": step, "loss": loss, "grad_norm": norm} for step, loss, norm in ROWS]
STATE = {
    "best_metric": None,
    "log_history": [*ENTRIES, {"step": 1500, "eval_loss": 9.0}, {"step": 1500, "train_loss": 7.0}],
    "max_steps": 1500,
}
SPELLINGS = {
    "clean": "step,loss,grad_norm\n500,2.5,0.5\n1000,2.25,0.75\n1500,2.0,1.5",
    "German": "Step;Loss;Grad Norm\n500;2,5;0,5\n1.000;2,250;0,75\n1.500;2;1,5\n",
    "tabs, reordered": "GRAD_NORM\tlr\tLOSS\tITER\n.5\t1\t2.5\t500\n.75\t1\t2.25\t1,000\n1.5\t1\t2\t1500.0\n",
    "title, gaps": 'A loss, by step\n\nstep,loss,norm\n500,2.5,.5\n,,\n7,,NA\n"1,000",2.25,.75\n1500,2,1.5\n',
    "spaces": "  step  loss  gnorm\n   500  2.5   0.5\n  1000  2.25  0.75\n  1500  2.0   1.5\n",
    "W&B": '"Step","a - train/loss","a - train/loss__MIN","a - grad_norm"\n'
    + "".join(f'"{step}","{loss}","0","{norm}"\n' for step, loss, norm in ROWS),
    "JSON lines": "starting\n" + "\n\n".join(map(json.dumps, ENTRIES)) + '\n{"step": 20',
    "a list": json.dumps(ENTRIES),
    "trainer_state": json.dumps(STATE, indent=2),
    "trainer_state on one line": json.dumps(STATE),
}


def check(tmp_path, content, *options):
    (path := tmp_path / "log.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return cli_runner().invoke(main, ["check", str(path), *options])


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_of_a_log_reads_the_same(spelling):
    assert list(Log(io.StringIO(SPELLINGS[spelling]))) == ROWS


def test_nan_is_a_value_and_an_empty_cell_is_not():
    (_, loss, norm), *rest = Log(io.StringIO("step,loss,grad_norm\n1,NaN,\n2,,\n3,,inf\n"))
    assert (math.isnan(loss), norm, rest) == (True, None, [(3, None, math.inf)])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ("step,loss\n", "it holds no loss"),
        ("1,2.5\n2,2.4\n", "no header that names a step and a loss"),
        ("Wall time,Step,Value\n1,2,3\n", "no column 'loss'.\nName the right one with --loss"),
        ('{"epoch": 1, "loss": 2}\n', "no column 'step'"),
        ("step,a - loss,b - loss\n1,2,3\n", "several columns could be the loss"),
        ("step,loss\n1,2.5\n2,2,4\n", "line 3 has 3 cells"),
        ("step,loss\n1,2.5\n2,tensor(2.4)\n", "line 3: the loss must be a finite number"),
        ("step,loss\n0.5,2\n", "line 2: the step '0.5' is not a whole number"),
        ("step,loss\n" + "".join(f"{9 - step},2\n" for step in range(9)), "Sort it by step"),
        (json.dumps(STATE, indent=1)[:120], "breaks off"),
        ('{\n"a": 1\n}', "no log_history"),
        ("step,loss\n1,2\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_log_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, cause):
    result = check(tmp_path, content)
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


def test_check_lists_the_events_and_draws_the_log(tmp_path):
    log = "\ufeffStep,Value\r\n" + "".join(
        f"{s},{x}\r\n" for s, x, _ in made_up(DIVERGING["to 7.9"], every=5)
    )
    found = json.loads(check(tmp_path, log, "--loss", "Value", "--json").stdout)
    assert [(event["step"], event["event"]) for event in found] == [(3000, "spike"), (3075, "diverged")]
    page = check(tmp_path, log, "--loss", "value").stdout
    assert "log.csv  diverged at step 5,995" in page
    assert any("⠀" < character <= "⣿" for character in page)
    assert "3,075  diverged  the loss stays at 7." in page


def test_a_large_trainer_state_is_read_through_a_window(tmp_path):
    entry = json.dumps({"step": 1, "loss": 2.0, "note": "x" * 10_000})
    (path := tmp_path / "trainer_state.json").write_text(f'{{"log_history": [{",".join([entry] * 4000)}]}}')
    tracemalloc.start()
    try:
        with path.open() as file:
            assert sum(1 for _ in Log(file)) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
