from contextlib import suppress

import pytest

from snugllm.cli import command_parser
from snugllm.cli.engine_flags import engine_arguments
from snugllm.config import CompilationMode, EngineArgs
from snugllm.config.engine_args import ARGUMENTS
from snugllm.errors import ConfigError

YAML = """\
model: org/from-file
max-model-len: 32K
max_num_seqs: 4
enable-prefix-caching: false
enforce-eager: true
memory-budget: 1.5 GiB
cudagraph-capture-sizes: [1, 2]
limit-mm-per-prompt:
  image: 3
stop: [é, "-x"]
revision:
pipeline-parallel-size: 1
"""


def parse(*words):
    return EngineArgs.create(**engine_arguments(command_parser("generate").parse_args(words)))


def test_keys_and_values_written_as_in_old_tutorials_are_spelt_out():
    with pytest.raises(ConfigError, match=r"""Write it as '{"image": 2, "video": 0}'"""):
        command_parser("serve").parse_args(["m", "--limit-mm-per-prompt", "image=2,video=0"])


def test_every_argument_is_a_flag():
    text = command_parser("plan").format_help()
    assert all(f"--{name.replace('_', '-')}" in text for name in ARGUMENTS)


def test_every_argument_that_takes_a_dict_takes_json():
    names = []
    for name, argument in ARGUMENTS.items():
        with suppress(ValueError, TypeError):
            argument.kind({})
            names.append(name)
    assert "pooler_config" in names
    options = command_parser("plan").parse_args(["m", *(f"--{it}={{}}" for it in names)])
    assert [getattr(options, name) for name in names] == [{}] * len(names)
    assert parse("m", "--pooler-config.pooling_type", "CLS").pooler_config.pooling_type == "CLS"


def test_spellings():
    args = parse(
        *("--max_model_len", "32k", "org/m", "-tp", "2", "-q=int8", "--kv-cache-memory-bytes=1G"),
        *("--no-enable-prefix-caching", "--device-memory-utilization", "0.5", "-O0"),
        *("--max-logprobs", "-1", "--allowed-media-domains", "a", "b"),
    )
    assert args == EngineArgs(
        model="org/m",
        max_model_len=32000,
        tensor_parallel_size=2,
        quantization="int8",
        kv_cache_memory_bytes=1 << 30,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.5,
        optimization_level=0,
        max_logprobs=-1,
        allowed_media_domains=("a", "b"),
    )
    harmless = ("--swap-space", "0", "--no-enable-lora", "--task=generate")
    assert parse(*harmless, "--model", "org/m") == EngineArgs(model="org/m")


def test_flags_that_cannot_matter_cost_one_line_of_the_log_each(tmp_path, caplog):
    (path := tmp_path / "options.yaml").write_text("no-use-tqdm-on-load: true")
    words = (
        "--swap-space 4 --disable-custom-all-reduce org/m --ignore-patterns a b --seed 1 "
        "--no-async-scheduling --attention-config.backend=X "
        "--structured-outputs-config.backend auto"
    )
    with caplog.at_level("INFO", "snugllm"):
        assert parse(*words.split(), f"--config={path}") == EngineArgs(model="org/m", seed=1)
    assert [line.split()[0] for line in caplog.messages] == [
        *("swap_space", "disable_custom_all_reduce", "ignore_patterns", "async_scheduling"),
        *("attention_config", "use_tqdm_on_load"),
    ]


def test_dotted_keys_merge_with_each_other_and_replace_json():
    args = parse(
        *("m", "--limit-mm-per-prompt.image.count", "5", "--limit_mm_per_prompt.image.width=64"),
        *("--limit-mm-per-prompt", '{"video": 1}', "--mm-processor-kwargs.max_pixels=1K"),
        *("-cc.mode=vllm_compile", "-cc.cudagraph_capture_sizes=[1]"),
        *("--compilation-config.cudagraph_capture_sizes+", "2,4"),
    )
    assert args.limit_mm_per_prompt == {"image": {"count": 5, "width": 64}}
    assert args.mm_processor_kwargs == {"max_pixels": 1024}
    assert args.compilation_config.mode is CompilationMode.VLLM_COMPILE
    assert args.compilation_config.cudagraph_capture_sizes == [1, 2, 4]


@pytest.mark.parametrize("prompt", ["--not_a.flag=1", "-5", "- item", "a=b"])
def test_values_stay_as_typed(prompt):
    assert command_parser("generate").parse_args(["m", "--prompt", prompt]).prompt == prompt


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_and_what_overrides_it(tmp_path, encoding):
    path = tmp_path / "options.yaml"
    path.write_bytes(YAML.replace("\n", "\r\n").encode(encoding))
    expected = EngineArgs(
        model="org/from-file",
        max_model_len=32768,
        max_num_seqs=4,
        enable_prefix_caching=False,
        enforce_eager=True,
        memory_budget=3 << 29,
        cudagraph_capture_sizes=[1, 2],
        limit_mm_per_prompt={"image": 3},
    )
    assert parse("--config", str(path)) == expected
    assert command_parser("generate").parse_args([f"--config={path}"]).stop == ["é", "-x"]
    overridden = parse(
        *("--max-num-seqs", "8", "--config", str(path), "org/m", "--no-enforce-eager"),
        "--limit-mm-per-prompt.video=0",
    )
    assert overridden == expected.replace(
        model="org/m", max_num_seqs=8, enforce_eager=False, limit_mm_per_prompt={"video": 0}
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("speculative-config: {method: ngram, num_speculative_tokens: 5}", ["--spec-tokens=3"]),
        ("spec-tokens: 5", ["-sc.method=ngram", "-sc.num_speculative_tokens=3"]),
    ],
)
def test_the_command_line_wins_under_either_name(tmp_path, line, words):
    (tmp_path / "options.yaml").write_text(line)
    assert parse("m", f"--config={tmp_path / 'options.yaml'}", *words).speculation.most_tokens == 3


def test_a_config_files_values_are_taken_as_written(tmp_path):
    def read(command, text, *words):
        (tmp_path / "options.yaml").write_text(text)
        return command_parser(command).parse_args([f"--config={tmp_path / 'options.yaml'}", *words])

    text = "api-key: [0123, 1.50]\nmax-model-len: 0512\nenforce-eager: yes\nhf-overrides: {a: no}\n"
    found = read("serve", text + "disable-access-log-for-endpoints: [/health, /load]")
    assert (found.api_key, found.max_model_len) == (["0123", "1.50"], "0512")
    assert (found.enforce_eager, found.hf_overrides) == (True, {"a": False})
    assert found.disable_access_log_for_endpoints == ["/health", "/load"]
    assert read("serve", "<<: {api-key: 0123}").api_key == ["0123"]
    assert read("generate", "prompt: 12:30").prompt == "12:30"
    found = read("transcribe", "language: no", "m", "a.wav", "--task=translate", "b.wav")
    assert (found.language, found.model_tag, found.files) == ("no", "m", ["a.wav", "b.wav"])


def test_a_config_file_that_is_not_unicode_is_refused(tmp_path):
    (path := tmp_path / "options.yaml").write_bytes(YAML.encode("cp1252"))
    with pytest.raises(ConfigError, match=r"options.yaml is not UTF-8 text. Save it as UTF-8"):
        parse("--config", str(path))


def test_a_block_of_text_in_a_config_file_keeps_its_tabs(tmp_path):
    (path := tmp_path / "options.yaml").write_bytes("chat-template: |\n  a:\xa0\n  \tb".encode())
    assert parse("m", "--config", str(path)).chat_template == "a:\xa0\n\tb"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["m", "--max-model-length", "5"], "Did you mean '--max-model-len'"),
        (["m", "--data-parallel-size", "4"], "does not support data_parallel_size=4"),
        (["m", "--structured-outputs-config.disable_any_whitespace=true"], "in each request"),
        (["--enable-prompt-embeds", "m"], "does not support enable_prompt_embeds=True"),
        (["m", "--max-num-seqs", "many"], "max_num_seqs.*whole number"),
        (["m", "--max-num-seqs", "--enforce-eager"], "--max-num-seqs needs a value"),
        (["m", "--hf-overrides", "{a: 1}"], "not valid JSON"),
        (["m", "--dtype.x", "1"], "no key 'x'"),
        (["m", "--hf-overrides.a=1", "--hf-overrides.a.b=2"], "both a value and keys"),
        (["m", "--model", "n"], "Two models"),
        (["--seed", "1"], "No model"),
        (["m", "--config", "absent.yaml"], "Cannot read the config file"),
    ],
)
def test_bad_usage(words, message):
    with pytest.raises(ConfigError, match=message):
        parse(*words)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max-num-seq: 1", "Did you mean 'max-num-seqs'"),
        ("- a list", "must map options"),
        ("a: 1\n\tb: 2", "not valid YAML on line 2"),
        ("hf-overrides:\n\ta: 2", "line 2.*no tabs"),
        ("seed:\xa01", "no-break spaces"),
        ("enforce-eager: perhaps", "true or false"),
        ("seed: !!python/name:os.sep", "not valid YAML"),
    ],
)
def test_bad_config_files(tmp_path, content, message):
    (tmp_path / "options.yaml").write_text(content)
    with pytest.raises(ConfigError, match=message):
        parse("m", "--config", str(tmp_path / "options.yaml"))
