"""Each kind of notation, as lines of `answer == reference` or `answer =/= reference`. They are model-labelled."""

import random
import re
from fractions import Fraction

import pytest

from olmo_rl.rewards.equivalence.compare import same_value
from olmo_rl.rewards.grading import math

KINDS = {
    "scientific notation": r"""
        6.02 \times 10^{23} == 6.02e23
        0.007 == 7e-3
        \frac{1}{2\cdot 100} == 5e-3
        4.5E-2 == \frac{9}{200}
        8.7 x 10^8 == 8.7e+08
        1.1×10⁻⁹ \text{ m} == 1.1e-9
        (1e-2, 3) == (0.01, 3)
        x = 2e-6 == 0.000002
        3e-2 == -2+3e
        \frac{2e-1}{3} == \frac{2}{3}e-\frac13
        7e-3 =/= 7e-4
        7e-3 =/= 7000
        1.5e-7 =/= 1.5e-07 + 1
        -\frac13 == -1./3
        \arcsin\frac{10}{13} == np.arcsin(10/13)""",
    "products": r"""
        4(5) == 20
        4(5) =/= 9
        (3)(4)(5) == 60
        5\left(\frac{2}{3}\right) == \frac{10}{3}
        5\left(\frac{2}{3}\right) =/= \frac{17}{3}
        2\sqrt{9} == 6
        2\sqrt{9} =/= 5
        4\binom{6}{2} =/= 19
        2[3+1] == 8
        2\frac{6}{3} =/= 4 + 0 \cdot 1 + 1
        n(n+1) == n^2+n
        3\frac{1}{4} == 3.25
        -3\frac14 == -3.25
        1 + 3\frac14 == 4.25
        2\frac{\pi}{3} == \frac{2\pi}{3}
        2^3\frac12 == 4
        f(2) =/= 2f""",
    "letter case": r"""
        A+a =/= 2a
        T/t =/= 1
        R =/= r
        Mg =/= mg
        \Delta =/= \delta
        2I =/= 2i
        E^2 =/= e^2
        I^2 R == R I^2
        \frac{GMm}{r^2} == \frac{mMG}{r^2}
        No == no
        TRUE == \text{True}""",
    "ratios and times": r"""
        6:8 == 3:4
        10:24 == 5:12
        2:4:6 == 1:2:3
        \frac12:\frac13 == 3:2
        a:b = 2:3 == 2:3
        3:2:1 =/= 3:1:2
        1:2:3 =/= \frac16
        1:2:3 =/= 1:6
        2:20 =/= 3:30
        2:10 \text{ am} =/= 1:05 \text{ am}
        2:10 =/= 1:05
        3:30 \text{ pm} =/= 0.1
        15:30 == 3:30 p.m.
        07:15 == 7:15
        4 PM == 4:00 \text{ p.m.}
        4 \text{ pm} =/= 4 \text{ am}""",
    "words": r"""
        dog =/= god
        rust =/= ruts
        on =/= no
        Ann, Eli =/= Nan, Lei
        \text{Ira} =/= Ari
        BCA =/= ABC
        Mary Lee =/= Army Eel
        yx == xy
        hgm == mgh
        zyx == xyz
        Sunday == \textbf{sunday}""",
    "units": r"""
        9 \text{ months} == 9
        8 \text{ lengths} == 8
        1 \text{ point} == 1
        4 \text{ times a week} == 4
        7 \text{ moths} == 7
        5 apples == 5
        5 \text{ ways to win} == 5
        4.7 \text{ k}\Omega == 4.7
        30 \text{ miles per hour} == 30
        25 \text{ meters squared} == 25
        9.8 \, \text{m/s}^2 == 9.8
        9.8 m/s^2 == 9.8
        3\,\mathrm{kg \cdot m^{2}} == 3
        5\,\mu\text{m} == 5
        -4°F == -4
        37^{\circ}\text{C} == 37
        25℃ == 25
        8千米 == 8
        \text{12 cm} == 12
        3 \text{ cm}, 4 \text{ cm} == 4, 3
        x = 5 \text{ feet} == 5
        2\sqrt{3} \text{ units} == \sqrt{12}
        3 \text{ fifths} =/= 3
        2 \text{ elevenths} =/= 2
        9 \text{ sixteenths} =/= 9
        7 \text{ twentieths} =/= 7
        3 \text{ twenty-firsts} =/= 3
        1 \text{ half} =/= 1
        3 \text{ times two} =/= 3
        3 \text{ point five} =/= 3
        5 \text{ squared} =/= 5
        5 \text{ at least} =/= 5
        14 \text{ 万} =/= 14
        3 nRT =/= 3
        2 abc =/= 2
        6 abxy =/= 6
        2 uvw =/= 2
        2 \text{x} =/= 2
        1.5 \text{ million} == 1500000""",
    "equations": r"""
        x=4 == 4
        4=x == 4
        x=4=y == 4
        3+4=7 == 7
        7 == 3+4=7
        x = \frac{6}{4} = 1.5 == \frac32
        \angle A = 30^\circ = \frac{\pi}{6} == \frac{\pi}{6}
        1 \text{ m} = 100 \text{ cm} == 100
        \frac12 = 50\% == 0.5
        \text{Area} = 12 == 12
        x = \frac13 \approx 0.33 == \frac13
        (x,y)=(1,2) == (1,2)
        2x-y+3=0 == y=2x+3
        xy=1 == y=\frac1x
        b=a=1 == a=b=1
        3+4=8 =/= 8
        x=2=3 =/= 3
        x=2=3 =/= x=3
        1=x=2 =/= 2
        x+1=x+2=9 =/= 9
        5 \text{ cm} = 6 \text{ cm} =/= 6
        x=1, y=2 =/= x=2, y=1
        1 =/= x^2+y^2=1
        0=0 =/= x+y=1""",
    "tiny differences": r"""
        1+10^{-400} =/= 1
        \pi+\frac{1}{3^{900}} =/= \pi+\frac{1}{3^{901}}
        \sqrt{10^{300}+1} =/= 10^{150}
        1-e^{-2000} =/= 1-e^{-2001}
        \frac{1}{1+e^{-900}} =/= 1
        (x+1)^2+2^{-999} =/= x^2+2x+1
        \frac{2^{2023}-1}{2^{2023}} == 1-\frac{1}{2^{2023}}
        2023! + 1 =/= 2023!
        e^{\pi\sqrt{163}} =/= 262537412640768744
        (\sin^2 1+\cos^2 1-1)\pi+5 =/= 7
        \frac{1}{\sin^2 1+\cos^2 1-1} =/= 7
        0.1000000000000000000001 =/= 0.1000000000000000000002
        \lfloor n/1000 \rfloor =/= \lfloor (n+1)/1000 \rfloor""",
    "functions": r"""
        \cos 60^\circ == 0.5
        2\sin(45°) == \sqrt2
        \sin 40^\circ \cos 40^\circ == \frac12\sin 80^\circ
        \tan^2 60^{\circ} == 3
        \sin 30^\circ =/= \sin 30
        \cos 20^\circ\cos 40^\circ\cos 80^\circ == \frac18
        \sin^{-1} 1 == \frac\pi2
        \sin 2x == 2\sin x\cos x
        \log_28 == 3
        \log 100 == 2
        log2(8) + \Gamma(3) == 5
        \ln 4 == 2\ln 2
        \lfloor 7/2 \rfloor + \lceil \pi \rceil == 7
        |-3| + \gcd(12, 18) == 9
        \frac{(n+1)!}{n!} == n+1
        \sqrt{\frac{g}{L}} == \frac{\sqrt g}{\sqrt L}
        \sqrt{x^2} =/= x
        \ln x + C =/= \ln|x| + C
        |x-200| =/= 200-x
        \sum_{k=1}^{10} k == 55
        {5 \choose 2} == 10""",
    "complex numbers and roots": r"""
        i^{2023} == -i
        (2+i)(2-i) == 5
        \sqrt{-9} == 3\mathrm{i}
        |3+4i| == 5
        2e^{i\pi/3} == 1+i\sqrt3
        \frac{1}{1+i} =/= \frac{1+i}{2}
        a_i^2 =/= -a
        \sqrt[5]{-32} == -2
        (-27)^{2/3} == 9
        \sqrt[3]{2+\sqrt5}+\sqrt[3]{2-\sqrt5} == 1
        \sqrt[3]{-x} == -\sqrt[3]{x}
        ∛(-27) == -3
        \sqrt[4]{-16} =/= -2
        \sqrt[3]{-8} =/= 1+i\sqrt3""",
    "fonts": r"""
        \boldsymbol{\sqrt{\frac{1}{4}}} == 0.5
        \textbf{\frac{3}{4}} == 0.75
        {\color{red} \frac{2}{3}} == 2/3
        \color{red}{\Huge 7} == 7
        \mathbf{2}^{\mathbf{10}} == 1024
        \underline{\mathbf{x+1}} == 1+x
        {\bf 8} == 8
        \textcolor[RGB]{1,2,3}{\mathbb{8}} == 8
        \pi\mathbf{r}^2 == r^2\pi
        __9__ == 9
        \text{$\frac{1}{2}$} == 0.5
        \mathbf{\frac{1}{2}} =/= 12""",
    "plain text": r"""
        3*pi/2 == \frac{3\pi}{2}
        sqrt(2)/2 == \frac{1}{\sqrt2}
        2sqrt(3 + 1) == 4
        5√2 == \sqrt{50}
        x¹⁰ == x^{10}
        2^10 == 1024
        2**(1/2) == \sqrt2
        2^(-3) == ⅛
        -2¾ == -2.75
        ¹⁄₃ == 1/3
        ln(2) == \ln 2
        a₁ + θ == \theta+a_1
        (-inf, 3] == (-\infty, 3]
        x >= 2 == x \ge 2
        12 ÷ 4 == 3
        2⁵ =/= 25
        3½ =/= \frac{31}{2}""",
    "arguments without braces": r"""
        \frac1x == x^{-1}
        \frac ab == a/b
        \frac{\sqrt\pi}2 == \frac12\sqrt{\pi}
        \tfrac\pi4 == \pi/4
        \binom52 == 10
        \sqrt[3]8 == 2
        e^\pi == e^{\pi}
        0.1\overline6 == \frac16
        1.\bar6 == \frac53
        0.\dot{1}4285\dot{7} == \frac17
        0.\dot3 == 1/3
        0.\overline{9} == 1
        0.\bar3 =/= 0.3""",
    "sets, tuples and intervals": r"""
        \{1,2\} =/= (1,2)
        (1,2) =/= \{1,2\}
        \{3,2,1\} =/= (3,2,1)
        1, 2 =/= [1,2]
        2,2,3 =/= 2,3,3
        \{(1,2),(3,4)\} == (3,4), (1,2)
        (\pm 3, 0) == (3,0), (-3,0)
        x = 2 \text{ or } x = 3 == 3, 2
        100,200 == 200, 100
        (2,100) =/= 2100
        \varnothing == \emptyset
        ∅ == \{ \}
        \text{the empty set} == \varnothing
        {} == \emptyset
        \{0\} =/= \emptyset
        \{\emptyset\} =/= \emptyset
        0 =/= \emptyset
        (0,1] \cup (1,2) == (0,2)
        \mathbb{R} == (-\infty, \infty)
        \mathbb{R} \setminus \{1\} == (-\infty,1) \cup (1,\infty)
        \{x \mid x > 0\} == (0, \infty)
        (1,2) \cup (3,4) =/= (1,4)
        \frac12\begin{bmatrix} 2 \\ 4 \end{bmatrix} == \begin{pmatrix} 1 \\ 2 \end{pmatrix}""",
    "primes": r"""
        f'(x) =/= f(x)
        y' =/= y
        y'' =/= y'
        A'B =/= AB
        (x+1)' =/= x+1
        y^{\prime} + 1 == 1 + y′
        2f'(x) == f^\prime(x) \cdot 2""",
    "choices": r"""
        \textbf{(C)}\ 12 == 12
        \text{(C) } \frac12 == 0.5
        \text{(C) 12} == C
        B) 7 == \text{(B)}
        D. -3 == -3
        12 == (C) 12
        (b) == B
        \text{Option B} == \text{b}
        (C) 12 =/= (D) 12
        (C) 12 =/= (C) 13
        (C) 12 =/= 13
        (C) 12 =/= D
        (A) or (B) =/= A
        (A) 5 (B) 6 =/= A
        A, B =/= A""",
    "inequalities": r"""
        5 > x \ge 2 == 2 \le x < 5
        c > b > a == a < b < c
        x > 2 \text{ and } x < 5 == 2 < x < 5
        2x < 4 == x < 2
        [2,5) == 2 \le x < 5
        (-\infty,1) \cup (2,\infty) == x<1 \text{ or } x>2
        5 \ge x > 2 =/= 2 \le x < 5
        a > b > c =/= a < b < c
        x > 2 \text{ or } x < 5 =/= 2 < x < 5
        -2x < -4 =/= x < 2
        2 \le x < 5 =/= [2,5)""",
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_notation(kind):
    misgraded = []
    for line in KINDS[kind].strip().splitlines():
        answer, sign, reference = re.split(" (==|=/=) ", line.strip())
        if math(rf"So \boxed{{{answer}}}.", reference) != (sign == "=="):
            misgraded.append(line.strip())
    assert misgraded == []


def rational_notations(value, rng):
    sign, top, bottom = "-" if value < 0 else "", abs(value.numerator), value.denominator
    k = rng.randint(2, 9)
    yield from (f"{sign}{top}/{bottom}", rf"{sign}\dfrac{{{top * k}}}{{{bottom * k}}}", f"{sign}{top} ÷ {bottom}")
    yield rf"{sign}{top}\left(\frac{{1}}{{{bottom}}}\right)"
    yield rf"{sign}\sqrt{{\frac{{{top**2}}}{{{bottom**2}}}}}"
    yield rf"\sqrt[3]{{{sign}{top**3}/{bottom**3}}}"
    yield rf"{sign}{top}·{bottom}⁻¹"
    yield rf"{sign}\frac{{{2 * top}}}{{{bottom}}}\sin 30^\circ"
    yield rf"\frac{{{-value.numerator}i^2}}{{{bottom}}}"
    if top > bottom > 1:
        yield rf"{sign}{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}"
    if 1000 % bottom == 0:
        thousandths = top * 1000 // bottom
        yield from (f"{sign}{thousandths // 1000:,}.{thousandths % 1000:03}", f"{sign}{thousandths}.0e-3")
        yield rf"{sign}{thousandths} \times 10^{{-3}}"
    if 99 % bottom == 0:
        yield rf"{sign}{top // bottom}.\overline{{{top % bottom * 99 // bottom:02}}}"


def render(value, rng):
    """A rational times one of 1, √2, π and x, which no other such pair equals."""
    rational, factor = value
    text = rng.choice(list(rational_notations(rational, rng)))
    factors = {
        "√2": [r"\sqrt{2}", "√2", "sqrt(2)", r"\frac{2}{\sqrt2}", "2^{0.5}"],
        "π": [r"\pi", "π", "pi", r"\arccos(-1)"],
        "x": ["x", r"\frac{x^2+x}{x+1}"],
    }
    if factor in factors:
        text = rng.choice(["({})*{}", r"\left({}\right) {}", r"{} \cdot {}"]).format(text, rng.choice(factors[factor]))
    return rng.choice(["%s", "%s", "$%s$", r"\mathbf{%s}", r"\displaystyle %s", r"\textcolor{red}{%s}"]) % text


def test_random_values_are_equal_in_every_notation_and_only_then():
    rng = random.Random(0)
    for _ in range(400):
        rational = Fraction(rng.choice([-1, 1]) * rng.randint(1, 5000), rng.choice([1, 2, 3, 7, 8, 11, 125]))
        value = (rational, rng.choice(["1", "1", "√2", "π", "x"]))
        nearby = rng.choice([-rational, rational + 1, rational + Fraction(1, 10**40), rational * 10])
        other = rng.choice([(nearby, value[1]), (rational, "π" if value[1] != "π" else "√2")])
        frame = rng.choice(["%s", "%s", "(%s, 7)", r"\{%s, 0\}", "y = %s", "%s < t"])
        reference, equal, unequal = (frame % render(each, rng) for each in (value, value, other))
        assert same_value(equal, reference), (equal, reference)
        assert not same_value(unequal, reference), (unequal, reference)


PIECES = r"""0 1 25 .5 x i e ( ) [ ] { } \{ \} | ^ _ ! ' , : = < + - / % ° \frac \sqrt \sin \log \binom \infty \pi \pm
\cup \text{ \lfloor \rfloor \max \gcd \bmod \approx \overline \mathbb{R} or é ½ \begin{pmatrix} \\"""


def test_nonsense_is_wrong_and_never_an_error():
    pieces = PIECES.split()
    rng = random.Random(0)
    for _ in range(1500):
        answer = " ".join(rng.choices(pieces, k=rng.randint(1, 7)))
        reference = rng.choice([r"\sqrt{7919}", "7919x^3", "(7919, 1)", "x < 7919", "y = 7919x", "7919:3"])
        assert not same_value(answer, reference), answer
    for answer in (
        "(" * 499 + "1" + ")" * 499,
        "{" * 499 + "1" + "}" * 499,
        "e^" * 400 + "e",
        "1 " + r"\text{ab} " * 99 + "+",
    ):
        assert not same_value(answer, "2")
