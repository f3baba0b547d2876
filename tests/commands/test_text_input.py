from tests.kit import read_jsonl


def test_text_input_is_read_like_any_other_file(mhr, tiny, tmp_path):
    def predict(name, content, code=0):
        (tmp_path / name).write_text(content)
        files = [f"--input={tmp_path / name}", f"--output={tmp_path / 'out.jsonl'}"]
        model = [f"--model={tiny['t5']}", "--max_new_tokens=4"]
        said = mhr("predict", "--task=text", *model, *files, code=code)
        return said if code else read_jsonl(tmp_path / "out.jsonl")

    clean = predict("a.jsonl", '{"id": "x", "input": "Who?"} {"input": "3.10"}')
    assert [row["id"] for row in clean] == ["x", "2"]
    assert predict("a.jsonl", '{"ID": "x", "Input": "Who?"} {"id": null, "input": 3.10}') == clean
    assert predict("a.csv", "Id;Input\nx;Who?\n;3.10\n") == clean
    assert "surrogate" in predict("a.jsonl", '{"input": "\\ud83d"}', code=2)
    assert "['prompt']" in predict("a.csv", "prompt\nWho?\n", code=2)
