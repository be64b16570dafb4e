from lanista.errors import printable


def test_text_is_printed_as_typed_but_for_what_steers_a_terminal():
    assert printable(ordinary := "学習率\u3000値 a\xa0b 👩\u200d🔬") == ordinary
    assert printable("a\x1b[2J\n\u202e") == r"a\x1b[2J\n\u202e"
