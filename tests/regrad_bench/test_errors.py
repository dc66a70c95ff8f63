from regrad_bench.errors import unknown


def test_near_choices_are_offered_whatever_the_case():
    error = unknown("model", "RESNET-18", ["mlp", "resnet18"])
    assert str(error) == "Unknown model 'RESNET-18'. Did you mean 'resnet18'?"


def test_with_nothing_near_the_first_choices_are_listed():
    assert str(unknown("rule", "zzz", ["a", "b"])) == "Unknown rule 'zzz'. Choose from a, b."
    assert str(unknown("rule", "zzz", map(str, range(20)))).endswith("10, 11 and 8 more.")
