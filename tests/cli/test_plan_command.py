from pathlib import Path

SCENARIO = """\
name: "=small [b]"
model: {layers: 6, hidden: 2048, heads: 16, vocab: 64000}
cluster: {accelerator: h100, devices: 4}
parallel:
  pp: [2, 4]
  tp: 1
  cp: {max: 1}
training: {seq_len: 4096, global_batch: 8, micro_batch: 1}
"""


def scenario(text=SCENARIO):
    Path("job.yaml").write_text(text)
    return "job.yaml"


def test_the_best_plan_is_written_runs_and_exports(cli):
    planned = cli("plan", scenario(), "--json", "--top", 2, "-o", "best.yaml")
    assert planned.code == 0 and len(planned.json["plans"]) == 2 and not Path("reports").exists()
    assert Path("best.yaml").read_text().startswith("version: 1\n")
    ran = cli("run", "best.yaml", "--json", "--no-verify", "--no-report").json["results"]
    assert [r["step_time_s"] for r in ran] == [planned.json["plans"][0]["result"]["step_time_s"]]
    assert "--pipeline-model-parallel-size" in cli("export", "best.yaml", "--to", "megatron").out


def test_the_table_shows_what_differs_and_the_budget(cli):
    out = cli("plan", scenario(), "--no-report", "--tokens", "15T").out
    header = out.splitlines()[4].split()
    assert out.startswith("=small [b]:") and "ZeRO" in header and "tp" not in header
    assert out.splitlines()[1] == "8 sequences of 4,096 tokens; bf16, megatron"
    assert "GPU-hours" in header and "15T tokens take" in out and "tp 1" in out


def test_nothing_fits_exits_with_1_and_writes_no_plan(cli):
    small = "--set", "cluster.accelerator.memory_gib=3"
    outcome = cli("plan", scenario(), "--no-report", "-o", "best.yaml", *small)
    assert outcome.code == 1 and "The closest miss needs" in outcome.out
    assert not Path("best.yaml").exists()
    outcome = cli("plan", "job.yaml", "--json", *small)
    assert outcome.code == 1 and outcome.json["plans"] == []
    assert outcome.json["closest"]["result"]["fits"] is False


def test_bad_input_exits_with_2_and_names_the_line(cli):
    outcome = cli("plan", scenario(SCENARIO.replace("[2, 4]", "[2, four]")))
    assert outcome.code == 2 and "job.yaml, line 5: parallel.pp" in outcome.err
    for option in (("--top", 0), ("--tokens", "many")):
        outcome = cli("plan", scenario(), *option)
        assert outcome.code == 2 and option[0][2:] in outcome.err
