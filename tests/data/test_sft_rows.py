from olmo_rl.data.sft import SftDatasetConfig


def test_a_prompt_that_reads_as_a_json_list_is_text(tokenizer, tmp_path):
    (tmp_path / "rows.jsonl").write_text(r'{"prompt": "[\"pear\", \"fig\"]", "completion": "fig"}')
    [conversation] = SftDatasetConfig([str(tmp_path / "rows.jsonl")]).build(tokenizer).conversations
    assert '["pear", "fig"]' in tokenizer.decode(list(conversation.sequences[0].tokens))
