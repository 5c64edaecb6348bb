def test_a_second_build_compiles_nothing(megaaot, regression):
    first = megaaot.json("build", regression)
    second = megaaot.json("build", regression)
    assert (first["compiled"], second["compiled"]) == (2, 0)
    assert [bundle["status"] for bundle in first["bundles"]] == ["built", "built"]
    assert [bundle["status"] for bundle in second["bundles"]] == ["cached", "cached"]
