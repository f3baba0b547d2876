"""The manual's own dataset and task, as a user would run them: in a folder outside the package."""

import re
from pathlib import Path

from tests.kit import finish, flags, read_jsonl, start

DOCS = Path(__file__).parents[2] / "docs"


def test_a_new_dataset_and_a_new_task_on_two_launched_processes(mhr, small, tmp_path):
    manual = (DOCS / "architecture.md").read_text()
    for code, name in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", manual, re.DOTALL):
        (tmp_path / name).write_text(code)
    (command,) = re.findall(r"```sh\nmhr (launch .*?)```", manual, re.DOTALL)
    words = command.replace("\\\n", " ").split()
    result = finish(start(*words, *flags(small | {"train.steps": 2}), cwd=tmp_path))
    assert result["count"] == 20
    rows = read_jsonl(Path(result["folder"]) / "predictions.jsonl")
    assert [(row["id"], row["right"]) for row in rows] == [(f"eval{n}", False) for n in range(20)]
    # The run folder finds both files from any other working directory.
    again = mhr("eval", f"--workdir={tmp_path / 'runs/titles'}", "--config.data.eval_limit=3")
    assert again["count"] == 3
