"""The reference is bash itself, run only on the harmless lines written here."""

import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipesim.errors import InputError
from pipesim.formats.shell import unknown
from pipesim.formats.shell.arithmetic import calculate
from pipesim.formats.shell.script import Script

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


def words_of(text, path=Path("job.sh"), **pinned):
    script = Script(path, pinned, lambda words: words[0] == "show").follow(text)
    return [word for command in script.commands for word in command.words[1:]]


def bash(text):
    show = 'show() { for word in "$@"; do printf "%s\\0" "$word"; done; }; export -f show\n'
    done = subprocess.run(
        [shutil.which("bash"), "-c", show + text],
        capture_output=True,
        env={"PATH": "/usr/bin:/bin"},
    )
    return done.stdout.decode().split("\0")[:-1]


SCRIPTS = [
    'A="x  y"; show $A "$A" \'$A\' a$A"b" "" \\$A "a\\"b"',
    'A=1 B="$A 2"\nC="$A\n $B"; show $C ${A}0 "$A $B" "$A$B"',
    'O=" \\\n --a 1 \\\n --b=2"; O+=" --c"; show $O \\\n  --d',
    'L=(a "b c" #\n d); L+=(e); L[0]=z; show "${L[@]}" ${L[*]} ${#L[@]} $L',
    "L=(a b c); show ${L[1+1]} ${L[-1]}",
    'L=(a b); L="${L[@]} c"; show $L; E=(); show "${E[@]}" x',
    'E=; show ${U:-1} ${E:-2} ${E-3} ${U-4} ${U:+5} ${E+6} "${U:-a b}"; : ${U:=7}; show $U',
    "N=Llama-7B.v1; show ${N,,} ${N^^} ${N%.*} ${N##*-} ${N#L*a} ${N%%a*} ${N/a/o} ${N//a/o} ${#N}",
    "A=7; show $((A*2+1)) $(( $A / 2 )) $[A-1] $((A>3?1:2)) $((-A%4)) $((2**3**2)) $((010))",
    "A=1; ((A+=2)); ((A++)); let B=A*2 'C = B - 1'; show $A $B $C `expr $A \\* 3` $(echo $A)",
    "S=2; if [ $S = 1 ]; then A=a; elif [[ $S -eq 2 ]]; then A=b; elif true; then A=c; fi; show $A",
    'if [ -z "$U" -a 1 -lt 2 ]; then show a; fi; if [ ! -z "$U" -o a != a ]; then show b; fi',
    'S=70B; if [[ $S == 7* && ( -n $U || $S != 7B ) ]]; then show a; fi; [ "$S" ] && show b',
    'S=ab; [[ $S == "a*" ]] && show a || show b; [ $S = "a*" ] || show c; test -n "$S" && show d',
    "F=false; if $F; then show a; else show b; fi; if ! $F; then show c; fi; ((2>1)) && show d",
    'S=b; case $S in a) A=1;; "b"|c) A=2;; *) A=3;; esac; case z in *) B=4;; esac; show $A $B',
    "for i in a {1..3} $(seq 2 2 6); do A+=$i; done; for ((i=0;i<3;i++)); do A+=$i; done; show $A",
    "for i in 1 2 3 4; do [ $i = 2 ] && continue; [ $i = 4 ] && break; show $i; done",
    "i=0; while [ $i -lt 3 ]; do i=$((i+1)); done; until ((i>4)); do ((i++)); done; show $i",
    'f() { A=$2; shift; show "$@" $#; return; A=no; }; f x y z; show $A',
    "A=1; f() { local A=2 B; B=3; show $A; }; B=0; f; show $A $B",
    "A=1; (A=2; show $A); { A=3; }; show $A; unset A; show ${A:-4}",
    "export A=1; declare -a L=(2 3); readonly R=4; A=5 true; show $A ${L[1]} $R",
    "export C='show a'; N=2; eval \"$C \\$N\"; bash -c '$C b' 2>&1 | cat; show c 2>&1 d",
    'while [ $# -gt 0 ]; do A=$1; shift; done; show ${A:-none} ${1:-first} "$@"',
    "show a; exit 0; show b",
    'P=2; R=3; T=${T:-$((P + R))}; show $T "${U:-$(($P * R + 1))}" ${V:-$((P * 4))}',
    "for C in 2,4,True 8,1,False; do IFS=',' read -r T P S <<< \"$C\"; show $T $P $S; done",
    'read A B <<< "1  2"; show $A $B',
    "PP=2; echo | PP=4; PP=8 | cat; PP=16 & wait; echo | { PP=32; }; show $PP",
    "declare -i N=2; N+=3; M=2; M+=3; show $N $M; N=N*2; show $N; declare +i N; N+=1; show $N",
    "f() { local -i N=1; N+=1; show $N; }; N=1; f; N+=1; show $N; declare -u U=a; show $U",
    "N=A; A=5; show ${!N}; cat <<EOF >/dev/null\nshow no\nEOF\nshow yes",
    'declare -A T=([small]=12 [large]=32); T[huge]=80; S=large; show ${T[$S]} "${T[huge]}"',
]


@needs_bash
@pytest.mark.parametrize("text", SCRIPTS)
def test_words_are_those_that_bash_passes(text):
    assert words_of(text) == bash(text) != []


SIGNS = "+ - * / % < <= == != && || & | ^".split()  # noqa: SIM905
EXPRESSIONS = st.recursive(
    st.integers(1, 40).map(str),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, st.sampled_from(SIGNS), inner),
        st.builds("({} ? {} : {})".format, inner, inner, inner),
        st.builds("{}({})".format, st.sampled_from(["", "-", "!", "~"]), inner),
    ),
    max_leaves=8,
)


@needs_bash
@settings(max_examples=10)
@given(st.lists(EXPRESSIONS, min_size=15, max_size=15))
def test_arithmetic_is_that_of_bash(expressions):
    values = {text: calculate(text, None, None) for text in expressions}
    values = {text: value for text, value in values.items() if unknown.is_known(value)}
    assert bash("show " + " ".join(f"$(({text}))" for text in values)) == list(values.values())


@pytest.mark.parametrize(
    ("text", "causes"),
    [
        ("show $U", ["U"]),
        ("A=$2; show $((A * 2))", ["2"]),
        ("shift; show $1", ["2"]),
        ("show $(nvidia-smi -L | wc -l)", ["run.nvidia-smi"]),
        ("A=1; if [ $1 = big ]; then A=2; fi; show $A", ["1"]),
        ("A=1; if [ -f /data ]; then A=2; fi; show $A", ["run.test"]),
        ("case $SIZE in 7) A=1;; *) A=2;; esac; show $A", ["SIZE"]),
        ("A=1; for i in $LIST; do A=2; done; show $A", ["LIST"]),
        ("A=1; f() { [ $U = x ] && return; A=2; }; f; show $A", ["U"]),
        ("A=1; for i in 1 2; do [ $U = x ] && break; A=2; done; show $A", ["U"]),
        ("A=1; read A; show $A", ["run.read"]),
        ("IFS=, read A B <<< 1,2,3; show $B", ["run.read"]),
        ("IFS= read A B <<< '1 2'; show $B", ["run.read"]),
        ("A=1; printf -v A %d 2; show $A", ["run.printf"]),
        ("L=(1 2); show ${L[$U]}", ["U"]),
    ],
)
def test_an_undecided_word_names_its_cause(text, causes):
    words = words_of(text)
    assert not any(map(unknown.is_known, words))
    assert unknown.causes(*words) == causes


def test_what_both_branches_agree_on_is_known():
    text = 'if [ $1 = a ]; then O="--x 1 --same 2 --y"; else O="--same 2 --z"; fi; show $O'
    assert list(filter(unknown.is_known, words_of(text))) == ["--same", "2"]


def test_a_branch_that_exits_decides_nothing():
    assert words_of("if [ $1 = a ]; then A=1; else A=2; exit 1; fi; show $A") == ["1"]


def test_a_pinned_variable_keeps_its_value():
    assert words_of("A=$(hostname); show $A $2", **{"A": "4", "2": "x"}) == ["4", "x"]


def test_a_sourced_file_beside_the_script_is_followed(tmp_path):
    (tmp_path / "sizes.sh").write_text("A=3")
    assert words_of('source "$(dirname "$0")/sizes.sh"; show $A', tmp_path / "job.sh") == ["3"]


def test_nothing_is_executed(tmp_path):
    mark = tmp_path / "ran"
    words_of(
        f"touch {mark}; A=$(touch {mark}); eval 'touch {mark}'; : > {mark}; show `touch {mark}`"
    )
    assert not mark.exists()


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "A=xx; while true; do A=$A$A; done",
        "for a in {1..999}; do for b in {1..999}; do :; done; done",
        "A='eval $A'; eval $A",
        "a=(" * 20_000,
        "a|" * 50_000,
        "(" * 3000 + "A=1" + ")" * 3000,
    ],
    ids=range(7),
)
def test_a_script_without_end_is_refused(text):
    with pytest.raises(InputError, match="pipesim follows"):
        words_of(text)
