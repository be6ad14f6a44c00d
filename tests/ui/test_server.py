"""The server, asked over loopback as its page and as a stranger would ask."""

import json
import multiprocessing
import socket
import time
import urllib.error
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import pipesim
from pipesim.ui.fields import fields
from pipesim.ui.server import listen
from pipesim.ui.start import start_from

SECRET = "a-secret-of-this-disk"
NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def post(address, path, body, **headers):
    headers = {"Origin": address.rstrip("/")} | headers
    sent = {name: value for name, value in headers.items() if value is not None}
    return NO_PROXY.open(urllib.request.Request(address + path, json.dumps(body).encode(), sent))


def step(address, **body):
    with post(address, "step", body) as response:
        return json.load(response)


@pytest.mark.parametrize("path", ["step", "launch", "plan"])
@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Origin": None},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
    ],
)
def test_only_its_own_page_is_answered(address, path, headers):
    with pytest.raises(urllib.error.HTTPError) as refusal:
        post(address, path, {}, **headers)
    assert refusal.value.code == 403


def test_it_listens_on_loopback_and_names_a_port_that_is_taken(address, cli):
    server = listen(start_from(Path("llama8"), {}), port=0)
    assert server.socket.getsockname()[0] == "127.0.0.1"
    server.server_close()
    outcome = cli("ui", "--no-browser", "--port", urlsplit(address).port)
    assert outcome.code == 2
    assert "--port" in outcome.err and "in use" in outcome.err


def test_no_request_reaches_a_file(address, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"model_type": "llama", "num_hidden_layers": 8, "hidden_size": 1024}
    model |= {"num_attention_heads": 8, "vocab_size": 31337, "intermediate_size": 4096}
    files = {
        "config.json": json.dumps(model),
        "order.csv": SECRET,
        "fit.yaml": f"{SECRET}: 1",
        "sizes.sh": "LAYERS=31337",
    }
    for name, text in files.items():
        Path(name).write_text(text)
    scenario = step(address)["scenario"]
    script = "python pretrain_gpt.py --num-layers $LAYERS --hidden-size 64 --num-attention-heads 4"
    for folder in (tmp_path, Path()):
        for request in (
            {"changes": [f"model={folder / 'config.json'}"]},
            {"changes": [f"schedules=[{{csv: {folder / 'order.csv'}}}]"]},
            {"changes": [f"calibration={folder / 'fit.yaml'}"]},
            {"pasted": f"{scenario}calibration: {folder / 'fit.yaml'}"},
            {"pasted": f"source {folder / 'sizes.sh'}\n{script}"},
        ):
            answer = step(address, scenario=scenario, **request)
            assert answer["error"], request
            assert SECRET not in str(answer) and "31337" not in str(answer), request
    assert {file.name for file in tmp_path.iterdir()} == set(files)


def test_a_schedules_csv_is_read_once_at_the_start(tmp_path):
    (tmp_path / "mine.csv").write_text("0F0,0B0\n1F0,1B0\n")
    (tmp_path / "job.yaml").write_text(
        "parallel: {pp: 2}\ntraining: {microbatches: 1}\nschedules: [{csv: mine.csv}]\n"
        "costs: {forward: 1, backward_input: 1, backward_weight: 1}\n"
    )
    settings = start_from(tmp_path / "job.yaml", {}).settings
    (tmp_path / "mine.csv").unlink()
    assert pipesim.simulate(pipesim.load(settings))["mine"].step_time_s == 6


@pytest.mark.parametrize(
    "change", ["training.global_batch=1000000", "what_if.jitter={spread: 0.1, samples: 70000}"]
)
def test_oversized_work_is_refused_and_the_last_result_stays(address, change):
    good = step(address)["good"]
    answer = step(address, scenario=good, good=good, changes=[change])
    assert answer["error"] and answer["good"] == good
    assert "1f1b" in answer["html"]


def test_a_request_past_the_limit_is_not_read(address):
    port = urlsplit(address).port
    head = f"POST /step HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nOrigin: http://127.0.0.1:{port}\r\n"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(f"{head}Content-Length: {2**30}\r\n\r\n".encode())
        assert b" 413 " in connection.recv(100)


def test_leaving_a_plan_ends_its_process(address):
    before = set(multiprocessing.active_children())
    with post(address, "plan", {"scenario": step(address)["scenario"]}) as response:
        response.readline()
        (process,) = set(multiprocessing.active_children()) - before
    while process.is_alive():
        time.sleep(0.02)
    assert process.exitcode != 0


def test_the_form_has_a_field_for_the_keys_of_every_section():
    keys = {field.key for field in fields()}
    assert {"model.hidden", "training.lora.rank", "parallel.etp", "costs.forward"} <= keys


def test_the_form_offers_every_kind_of_loss():
    (loss,) = (field for field in fields() if field.key == "training.fused_loss")
    assert loss.choices == ("true", "false", "native")
