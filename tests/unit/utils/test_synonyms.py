from eagle_swap.utils import find_synonyms


def test_find_synonyms_lists_every_class_that_a_noun_may_refer_to():
    synonyms = find_synonyms(["Bicycle", "motorcycle", "dining table", "coffee table", "zebra"])
    assert synonyms == {"bike": [0, 1], "motorbike": [1], "scooter": [1], "table": [2, 3]}


def test_find_synonyms_omits_the_name_of_another_class():
    assert find_synonyms(["couch", "Sofa"]) == find_synonyms(["zebra"]) == {}
