"""Every reader, on files as people save them and on seeded damage."""

import random
import re
import tracemalloc
from pathlib import Path

import pytest

from pipesim.errors import InputError
from pipesim.formats.imports import import_files

DATA = Path(__file__).parent.parent / "data" / "imports"
H100 = {"cluster.accelerator": "h100"}
FLAGS = (
    "--num-layers 9\n--hidden-size 1024\n--num-attention-heads 16\n--vocab-size 32000\n"
    "--seq-length 512\n--micro-batch-size 1\n--num-experts 4\n--moe-layer-freq '([0]*1+[1]*8)'\n"
    "--pipeline-model-parallel-size 4\n--pipeline-model-parallel-layout 'Ett|(ttt|)*2,tL'\n"
)
TRACE = (
    '{"distributedInfo": {"rank": 0, "world_size": 1},\n"traceEvents": [\n'
    '{"ph": "X", "cat": "user_annotation", "name": "PP:0F0", "ts": 0, "dur": 20},\n'
    '{"ph": "X", "cat": "user_annotation", "name": "PP:0B0", "ts": 20, "dur": 40}\n]}\n'
)
SAMPLES = {file.name: file.read_text() for file in sorted(DATA.glob("*.*"))}
SAMPLES |= {"flags.txt": FLAGS, "trace.json": TRACE}


def read(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return import_files([folder / name], {} if name == "trace.json" else H100)


SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "no last newline": str.rstrip,
    "blank lines around": lambda text: f"\n\n{text}\n\n",
    "a comment in cp1252": lambda text: f"# Zoë's run\n{text}".encode("cp1252"),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_file_reads_the_same_however_it_is_saved(tmp_path, name):
    clean = read(tmp_path, name, SAMPLES[name])
    for way, save in SAVED.items():
        if (name, way) != ("trace.json", "a comment in cp1252"):
            found = read(tmp_path, name, save(SAMPLES[name]))
            assert (found.settings, found.measured) == (clean.settings, clean.measured), way


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("config.json", r'"(\w+)":', lambda match: match[0].upper()),
        ("config.json", r": (\d+),", r': "\1", // as a string'),
        ("config.json", "true", "true,"),
        ("config.json", r"(?s).+", r"```json\n\g<0>```\n"),
        ("mindformers.yaml", r"\w+:", lambda match: match[0].title()),
        ("mindformers.yaml", r": (\d+|True)\n", r': "\1"\n'),
        ("mindformers.yaml", r"\A", "Llama on 16 devices\n\n"),
        ("torchtitan.toml", r"\w+", lambda match: match[0].upper().replace("TRUE", "true")),
        ("torchtitan.toml", r"\A", "Llama on 32 devices\n\n"),
        ("flags.txt", r"\A", "Flags of Zoe's run\n"),
        ("flags.txt", r"\n", " \\\\\n"),
        ("flags.txt", r"--[\w-]+", lambda match: match[0].upper().replace("--", "–")),
        ("flags.txt", r"(--[\w-]+) ", r"\1="),
        ("run.log", r"\A", "Job 42, started on Monday\n"),
    ],
    ids=range(14),
)
def test_a_file_reads_the_same_however_it_is_typed(tmp_path, name, old, new):
    clean = read(tmp_path, name, SAMPLES[name])
    found = read(tmp_path, name, re.sub(old, new, SAMPLES[name]))
    assert found.settings | {"not_modelled": []} == clean.settings | {"not_modelled": []}
    assert len(found.unmodelled) == len(clean.unmodelled)


ODD = [
    *("0", "-1", "1e400", "nan", "9" * 5000, "1000000000", "4096", "1.5", "²", "", "null", "true"),
    *("[]", "{}", "[[]]", "[1, [2]]", '{"a": 1}', '"', "'", "`", "(", ")", "$(", "${", "$((", "\\"),
    *("*", "|", "&a", "*a", "<<", "\n", "\t", "#", "\ue000", "\x1b", "$1", "None", "é", ";;", "fi"),
]


def damaged(text, generator):
    pieces = re.findall(r"[\w.]+|\W", text)
    values = [n for n, piece in enumerate(pieces) if piece[0].isdigit() or piece[0].isupper()]
    for _ in range(generator.choice([1, 1, 2, 5])):
        at = generator.choice(generator.choice([values, range(len(pieces))]))
        pieces[at] = generator.choice(generator.choice([ODD, ODD, pieces]))
    return "".join(pieces[: generator.choice([None] * 9 + [generator.randrange(len(pieces))])])


@pytest.mark.parametrize("name", SAMPLES)
def test_damage_gives_a_scenario_or_a_clean_error(tmp_path, name, rounds=60):
    generator, refused = random.Random(name), 0
    for _ in range(rounds):
        try:
            found = read(tmp_path, name, damaged(SAMPLES[name], generator))
            if not found.missing:
                found.scenario()
            found.to_yaml()
        except InputError as error:
            refused += 1
            assert len(str(error)) < 2000
    assert 0 < refused < rounds


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"a": ' + "[" * 200_000),
        ("config.json", '{"a": "' + '\\"' * 200_000),
        ("torchtitan.toml", "[model]\n" + "a." * 50_000 + "a = 1"),
        ("launch.sh", "A=x; while true; do A=$A$A; done"),
        ("launch.sh", "A=(x); while true; do A=(${A[@]} ${A[@]}); done"),
        ("flags.txt", FLAGS + "--pipeline-model-parallel-layout E(t*99999999|)*99999999L"),
        ("flags.txt", FLAGS + "--moe-layer-freq (" + "[1]*9999+" * 999 + "[1])*9999 --seq-length"),
    ],
    ids=range(7),
)
def test_input_built_to_explode_is_refused_in_little_memory(tmp_path, name, text):
    tracemalloc.start()
    try:
        with pytest.raises(InputError):
            read(tmp_path, name, text)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
