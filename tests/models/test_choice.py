import pytest

from proxy.core.errors import ModelError
from proxy.models.choice import choose_gguf
from proxy.models.resolve import resolve

COMPANIONS = [
    *(
        shape.format(head)
        for head in ("mtp", "MTP", "eagle3", "EAGLE3", "dflash", "DFlash2", "dspark", "draft")
        for shape in (
            "{}-big-27B-Q4_K_M",
            "big-27B-Q4_K_M-{}",
            "big-27B.Q4_K_M.{}",
            "big_27B_Q4_K_M_{}",
            "big-27B-{}-Q4_K_M",
            "{}/big-27B-Q4_K_M",
            "{}-heads/Q4_K_M/model",
            "Q4_K_M/{}-big",
        )
    ),
    "big-27B-it-assistant-Q4_K_M",
    "mmproj-Q4_K_M",
    "big-27B.mmproj-Q4_K_M",
    "imatrix",
    "imatrix_maker",
    "big-27B-BF16.imatrix",
]


def chosen(stems, tag=None):
    return choose_gguf("repo", [f"{stem}.gguf" for stem in stems], tag)[0].removesuffix(".gguf")


@pytest.mark.parametrize("model", ["big-27B-it-qat-Q8_0", "big-27B-it-qat-Q4_K_M", "big-27B"])
def test_a_companion_is_never_chosen_over_its_model(model):
    assert {chosen([companion, model]) for companion in COMPANIONS} == {model}


def test_a_tag_that_only_a_companion_has_is_refused():
    for companion in COMPANIONS:
        with pytest.raises(ModelError, match=r"no Q4_K_M file; .*colon: Q8_0$"):
            chosen([companion, "big-27B-it-Q8_0"], "Q4_K_M")


@pytest.mark.parametrize(
    "name", ["mtp-m-Q4_0", "m-EAGLE3-F16", "dspark/m-Q8_0", "m-imatrix", "mmproj-F16"]
)
def test_companions_alone_are_no_model(name):
    with pytest.raises(ModelError, match="holds no model, only draft heads"):
        chosen([name])


@pytest.mark.parametrize(
    "model",
    [
        "big-27B-MTP-Q4_K_M",
        "big-27B-Q4_K_M-mtp",
        "MTP-Coder-Q4_K_M",
        "Draft-Writer-Q4_K_M",
        "smtp-helper-Q4_K_M",
        "Eagle-3B-Q4_K_M",
        "big-NEO-Imatrix-Q4_K_M",
        "big-MTP-GGUF/big-MTP-Q4_K_M",
    ],
)
def test_a_model_that_only_sounds_like_a_companion_is_found(model):
    beside = [model.replace("Q4_K_M", "Q8_0"), "mtp-big-Q4_K_M", f"{model}-draft", "mmproj-F16"]
    assert chosen([*beside, model]) == chosen([*beside, model], "q4_k_m") == model


@pytest.mark.parametrize("head", ["MTP/big-Q4_K_M", "big-Q4_K_M-MTP", "MTP-big-Q4_K_M"])
def test_a_model_with_a_mark_wins_over_its_own_head(head):
    assert chosen([head, "big-MTP-Q8_0"]) == "big-MTP-Q8_0"


def test_a_model_that_was_made_with_an_importance_matrix_is_the_second_choice():
    made = "m-Q4_K_M-imatrix"
    assert chosen([made, "m-F16"]) == chosen([made, "m-Q8_0"], "Q4_K_M") == made
    assert chosen([made, "m-Q8_0"]) == "m-Q8_0"


def test_a_tag_can_ask_for_the_variant_with_a_mark():
    names = ["big-Q4_K_M", "big-MTP-Q4_K_M", "other-MTP-Q6_K"]
    assert [chosen(names, tag) for tag in ("Q4_K_M", "mtp-Q4_K_M", "Q6_K")] == names


def test_the_default_is_the_nearest_to_four_bits():
    best_first = (
        "Q4_K_M UD-Q4_K_M UD-Q4_K_XL q4_k_s Q4_0 IQ4_XS MXFP4_MOE Q5_K_M UD-Q5_K_XL Q6_K Q8_0 "
        "Q3_K_M UD-IQ3_XXS BF16 Q2_K TQ1_0 Q4_0_4_8"
    )
    names = [f"m-{tag}" for tag in best_first.split()]
    assert [chosen(sorted(names[at:])) for at in range(len(names))] == names


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("q4_k_xl", "m-UD-Q4_K_XL"),
        ("ud-q4_k_xl", "m-UD-Q4_K_XL"),
        ("Q2_K", "m.i1-Q2_K"),
        ("i1-Q2_K", "m.i1-Q2_K"),
        ("Q3_K_M", "m-long-Q3_K_M"),
        ("UD-Q3_K_M", "m-UD-Q3_K_M"),
        ("mxfp4", "m-MXFP4_MOE"),
        ("F16", "m-long-fp16"),
        ("IQ4_XS", "IQ4_XS/model"),
        ("Q6_K", "m_q6_k_imat"),
    ],
)
def test_a_tag_is_found_however_it_is_spelled(tag, expected):
    names = (
        "m-UD-Q4_K_XL m.i1-Q2_K m-Q2_K_L m-long-Q3_K_M m-UD-Q3_K_M m-MXFP4_MOE m-BF16 "
        "m-long-fp16 m-F16-Q8_0 IQ4_XS/model m_q6_k_imat"
    )
    assert chosen(names.split(), tag) == expected


def test_models_with_no_tag_are_offered_by_name():
    with pytest.raises(ModelError, match=r"several models.*a\.gguf, b\.gguf"):
        chosen(["a", "sub/b"])
    assert chosen(["a", "sub/b"], "b.gguf") == "sub/b"


def test_a_local_folder_is_searched_with_its_subfolders(tmp_path):
    parts = [f"UD-Q4_K_XL/m-UD-Q4_K_XL-0000{part}-of-00002.gguf" for part in (1, 2)]
    others = ["m-BF16.gguf", "MTP/m-Q4_K_M.gguf", ".trash/m-Q4_K_M.gguf", "._m-Q4_K_M.gguf"]
    for name in (*parts, *others, "vision.safetensors"):
        (tmp_path / "m" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "m" / name).write_bytes(b"GGUF")
    (tmp_path / "m" / "loop").symlink_to(".")
    found = resolve(str(tmp_path / "m"), tmp_path)
    assert (found.name, found.path) == ("m-UD-Q4_K_XL", tmp_path / "m" / parts[0])
    assert resolve(f"{tmp_path}/m:bf16", tmp_path).path == tmp_path / "m" / "m-BF16.gguf"
