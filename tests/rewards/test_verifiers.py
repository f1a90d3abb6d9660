"""The labels in this file are model-labelled."""

import json
import subprocess
import sys

import pytest

from olmo_rl.errors import UsageError
from olmo_rl.rewards import answers
from olmo_rl.rewards.grading import exact, gsm8k, math, think_format
from olmo_rl.rewards.verifiers import resolve

EQUAL = [
    (r"0.\overline{3}", r"\frac13"),
    ("52", "52_8"),
    ("52_{8}", "52_8"),
    ("x=5", "5"),
    ("5", "x=5"),
    ("-2, 1", "1,-2"),
    (r"1+\sqrt{19}, 1-\sqrt{19}", r"1 \pm \sqrt{19}"),
    (r"+\infty", r"\infty"),
    (r"1.8", r"1\frac{4}{5}"),
    (r"\frac{275}{2}", r"137 \frac{1}{2}"),
    ("1 4/5", "1.8"),
    (r"East", r"\text{east}"),
    (r"B", r"\text{(B)}"),
    (r"\textbf{(B)}", r"B"),
    (r"4:30 PM", r"\text{4:30 p.m.}"),
    ("7i-2", "-2 + 7i"),
    ("(b+2)(a+5)", "(a+5)(b+2)"),
    (r"\begin{pmatrix} 0.2 \\ -3.6 \end{pmatrix}", r"\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix}"),
    (r"[-2,7]", r"x \in [-2,7]"),
    (r"(3,\infty)\cup(-\infty,2)", r"(-\infty, 2) \cup (3, \infty)"),
    ("2x+3=y", "y = 2x + 3"),
    (r"50\%", r"\frac12"),
    (r"12\pi \text{ cm}^2", r"12\pi"),
    (r"\frac{270}{7}", r"\frac{270}7\text{ degrees}"),
    ("633825300114114700748351602688", "2^{99}"),
    (r"3,2,\frac{3\pm i\sqrt3}{2}", r"2,3,\frac{3+i\sqrt{3}}{2},\frac{3-i\sqrt{3}}{2}"),
    (r"1.5\times 10^{3}", r"1500"),
    ("1e3", "1000"),
    (r"2^{0.5}", r"\sqrt2"),
    (r"2^0.5", r"\sqrt2"),
    (r"\frac{1.5}{3}", r"0.5"),
    ("3.0", "3"),
    ("-0", "0"),
    (r"\sqrt{2}\approx 1.41", r"\sqrt{2}"),
    ("5!", "120"),
    ("(-1)^{10^9}", "1"),
    (r"\pm 6", r"6,-6"),
    (r"x=\pm 2", r"2,-2"),
    ("21st", "21"),
    (r"\binom{5}{2}", r"10"),
    (r"\frac{\cos x}{\sin x}", r"\cot x"),
    (r"\sqrt{5+2\sqrt6}", r"\sqrt2+\sqrt3"),
    (r"\sin(\pi)", r"0"),
    (r"\cos^2 1+\sin^2 1-1", r"0"),
    (r"\log_2 8", r"3"),
    ("5^{th}", "5"),
    (r"5\text{th}", r"5"),
    (r"\{1,1,2\}", r"\{1,2\}"),
    ("3:4", "3:4"),
    (r"3 : 4", r"\frac34"),
    (r"\frac{1}{2}\text{ inch}", r"0.5"),
    ("1,000.50", "1000.5"),
    (r"5\,000", r"5000"),
    (r"\emptyset", r"\{\}"),
    ("1,2,3", "(1,2,3)"),
    (r"100\%", r"1"),
    ("47", "047"),
    ("047", "47"),
    ("0", "000"),
    (r"\frac13", "0.3333333333333333"),
]
UNEQUAL = [
    ("2m", "2"),
    (r"5 \text{ million}", r"5"),
    ("0.0000001", "0.0000002"),
    ("(0.0000001, 1)", "(0.0000002, 1)"),
    (r"(\frac{1}{3^{70}}, 1)", r"(\frac{1}{3^{71}}, 1)"),
    ("2^{-5000}", "2^{-5001}"),
    (r"0.333333", r"\frac13"),
    ("52_9", "52_8"),
    ("y=5", "x=5"),
    ("1 2", "12"),
    ("1, 234", "1234"),
    ("5, 8, 13", "4, 9, 13"),
    (r"1+\sqrt{19}", r"1 \pm \sqrt{19}"),
    (r"\frac{1}{0}", r"5"),
    (r"\frac{0}{0}", r"0"),
    (r"\infty", r"5"),
    (r"-\infty", r"\infty"),
    (r"\text{seat}", r"\text{east}"),
    (r"\text{(C)}", r"\text{(B)}"),
    (r"4:30 \text{ a.m.}", r"\text{4:30 p.m.}"),
    (r"2\mathrm{i}", r"2"),
    ("2+7i", "-2+7i"),
    (r"\begin{pmatrix} 0.2 \\ 3.6 \end{pmatrix}", r"\begin{pmatrix} 1/5 \\ -18/5 \end{pmatrix}"),
    ("(3,3)", "(4,4)"),
    ("(5,2)", "(6,1)"),
    ("633825300114114700748351602689", "2^{99}"),
    (r"\pi \approx 3", r"3"),
    (r"5 \text{ or more}", r"5"),
    (r"\text{not } 5", r"5"),
    ("6 or 7", "7"),
    ("x=6, x=7", "7"),
    (r"6 \quad 7", r"13"),
    (r"6 \quad 7", r"42"),
    ("6; 7", "7"),
    (r"6 \\ 7", r"7"),
    ("9^{9^{9^9}}", "81"),
    ("((50!)!)!", "3"),
    ("2^{2^{30}}", "2^{2^{31}}"),
    (r"\text{The answer is } 5", r"5"),
    (r"30^\circ", r"\frac{\pi}{6}"),
    ("10^{100}+1", "10^{100}"),
    ("2,5", "2.5"),
    ("(1,2,3)", "(3,2,1)"),
    ("x^{0.0000001}", "x^{0.0000002}"),
    (r"\frac{x}{3^{70}}", r"\frac{x}{3^{71}}"),
    ("470", "047"),
]


@pytest.mark.parametrize("answer, reference", EQUAL + UNEQUAL)
def test_values_are_compared_exactly(answer, reference):
    assert math(f"So \\boxed{{{answer}}}.", reference) == ((answer, reference) in EQUAL)


@pytest.mark.parametrize(
    "completion, answer",
    [
        (r"\boxed{315} or rather \boxed{315}", "315"),
        (r"\boxed{8}, no: \boxed{9", None),
        (r"\boxed{\{1\}} $", r"\{1\}"),
        (r"$\boxed 7$", "7"),
        ("\\boxed{3}\nAnswer: 4", "3"),
        ("Answer: 3\n\n**Final Answer**:\n\n4\nDone.", "4"),
        ("Answer:\n\\[\nx + 1\n\\]", "x + 1"),
        ("Final Answer: The final answer is $5$. I hope it is correct.", "$5$."),
        (r"\boxed{3}</think>It is 4.", None),
        (r"\boxed{3}</think> <answer> 4 </answer> \boxed{5}", "4"),
        ("It is 4.", None),
        ("Answer: **2**5**", "2**5"),
    ],
)
def test_the_final_answer(completion, answer):
    assert answers.final_answer(completion) == answer


@pytest.mark.parametrize(
    "completion, reference, correct",
    [
        ("She pays $1,250.00.", "Add them.\n#### 1,250", True),
        ("From 12 take 5, leaving 7 apples.", "7", True),
        ("It is 7, not 12.", "7", False),
        ("So 10-3", "3", True),
        ("It falls to -$3.", "-3", True),
        ("It falls to −3.", "3", False),
        ("About 3/4.", "4", False),
        (r"\boxed{\frac{3}{4}}", "4", False),
        ("It is 2.5", "5", False),
        ("<think>7</think> I do not know.", "7", False),
        ("9" * 10_000, "9", False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_gsm8k_takes_the_last_number(completion, reference, correct):
    assert gsm8k(completion, reference) == correct


@pytest.mark.parametrize("verifier", [math, gsm8k, exact])
def test_there_is_no_answer_while_thinking_goes_on(verifier):
    guess = r"Maybe \boxed{41}"
    assert verifier(guess, "41") and verifier(f"<think>Hmm.</think>{guess}", "41")
    assert not verifier(f"<think>{guess}", "41")
    assert not verifier(f"<think>Hmm.</think> Wait. <think>{guess}", "41")
    assert not verifier("<think>Say <answer>41</answer>", "41")


def test_the_usual_spellings_of_an_answer_share_a_vote():
    for spellings in (["0.5", r"\dfrac12", "½", r"\frac{1}{2} \text{ cm}"], ["B", r"\text{(B)}"], ["No", r"\text{no}"]):
        assert len(set(map(answers.vote, spellings))) == 1
    assert len(set(map(answers.vote, ["R", "r", "2", "2 mgh", "x'", "x"]))) == 6


def test_exact_match_and_format():
    assert exact(" Paris\n", "Paris") and exact("Hmm.</think><answer>Paris</answer>", "Paris")
    assert not exact("paris", "Paris") and not exact("Not Paris", "Paris") and not exact("7", "007")
    assert think_format("Hmm.</think>\n <answer>4</answer>", None)
    for text in ("<answer>4</answer>", "</think>So <answer>4</answer>", "</think><answer>4"):
        assert not think_format(text, None)


def test_names_resolve_to_the_longest_verifier_that_begins_them():
    names = ["MATH", "math_aime_2025", "math_strict", "math_strict_v2"]
    assert [resolve(name, ["math_strict"]) for name in names] == ["math", "math", "math_strict", "math_strict"]
    for name in ("maths", "math_tools:check"):
        with pytest.raises(UsageError, match=f"a.csv, line 2: there is no verifier '{name}'"):
            resolve(name, (), "a.csv, line 2")


def test_plain_numbers_need_neither_sympy_nor_torch():
    script = r"""
import sys, olmo_rl.rewards.worker
from olmo_rl.rewards.grading import math
assert math(r"\boxed{\$1,200.0 \text{ a day}}", "01200") and not math("Answer: 3/4", "0.7")
assert not {"sympy", "math_verify", "torch", "numpy", "olmo_core"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("piece", [r"\text{", r"\boxed{", "{", "1,", "9", " ", "answer", "Answer: ", "<answer>", "$"])
def test_a_long_repetition_is_just_wrong(piece):
    for text in (piece * 200_000, "Answer: " + piece * 200_000):
        assert not (math(text, "12") or gsm8k(text, "12") or exact(text, "12"))


def read(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def test_agreement_with_graded_model_outputs(shared):
    agreed = 0
    for row in read(shared / "data/graded/math_cot_100.jsonl"):
        for index, (text, label) in enumerate(zip(row["response"], row["score"], strict=True)):
            agreed += math(text, row["answer"]) == (label or row["idx"] == 3 or (row["idx"], index) == (72, 7))
    assert agreed == 800


def test_reference_solutions_match_their_own_answers(shared):
    assert sum(math(row["solution"], row["answer"]) for row in read(shared / "data/math_500.jsonl")) == 500
    assert sum(gsm8k(row["answer"], row["answer"]) for row in read(shared / "data/gsm8k_test.jsonl")) == 1319


@pytest.mark.parametrize("name", ["grading.jsonl", "grading-2.jsonl"])
def test_known_cases(shared, name):
    rows = read(shared / "cases" / name)
    assert [row for row in rows if math(row["completion"], row["ground_truth"]) != row["correct"]] == []
