"""Chats through transformers' templates and through ours must give the same tokens: chats.py QUANTLOOM_BINARY.

The templates are model-written, each in the manner of a published family. `score --receipt` records our tokens.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

MODEL = Path(__file__).resolve().parents[2] / "fixtures/qwen3/hf"

# Tools as XML, with every further key of a schema printed by its type.
QWEN3_CODER = """
{%- macro rest(schema, known) %}
  {%- for key in schema if key not in known %}
    {%- set value = schema[key] %}
    {%- if value is mapping or (value is sequence and value is not string) %}
      {{- '\\n<' ~ key ~ '>' ~ (value | tojson | safe) ~ '</' ~ key ~ '>' }}
    {%- else %}
      {{- '\\n<' ~ key ~ '>' ~ value ~ '</' ~ key ~ '>' }}
    {%- endif %}
  {%- endfor %}
{%- endmacro %}
{%- if tools is iterable and tools | length > 0 %}
  {%- for tool in tools %}
    {{- '<tool>' ~ tool.function.name }}
    {%- for name, schema in tool.function.parameters.properties | items %}
      {{- '\\n<field>' ~ name }}{{ rest(schema, ['description']) }}
    {%- endfor %}
  {%- endfor %}
{%- endif %}
{%- for turn in messages %}
  {%- if turn.role != 'tool' or loop.previtem.role != 'tool' %}<|im_start|>{{ turn.role ~ '\\n' }}{% endif %}
  {{- turn.content | trim if turn.content is string }}
  {%- for call in turn.tool_calls if turn.tool_calls is iterable %}
    {{- '<call=' + call.function.name + '>' }}
    {%- for name, value in call.function.arguments | items %}
      {{- '<' + name + '>' + (value | tojson if value is mapping else value | string) }}
    {%- endfor %}
  {%- endfor %}
  {%- if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant{% endif %}
"""

# A header with BOS and a date, indented JSON, and one call to a message.
LLAMA3 = """
{{- bos_token }}
{%- if not date_string is defined %}{% set date_string = strftime_now('%%d') if strftime_now is defined %}{% endif %}
{%- set has_system = messages[0]['role'] == 'system' %}
[system] {{ date_string }} {{ messages[0]['content'] | trim if has_system else '' }}
{% if tools is not none %}
  {% for tool in tools %}
{{ tool | tojson(indent=4) }}
  {% endfor %}
{% endif %}
{% for turn in messages[1 if has_system else 0:] %}
  {% if 'tool_calls' in turn %}
    {% set function = (turn.tool_calls | first).function %}
[call] {"name": "{{ function.name }}", "parameters": {{ function.arguments | tojson }}}
  {% elif turn.role == 'tool' %}
[ipython] {{ turn.content | tojson if turn.content is iterable else turn.content }}
  {% else %}
[{{ turn.role }}] {{ turn.content | trim }}{{ eos_token }}
  {% endif %}
{% endfor %}
"""

# Optional documents and controls, marks around the assistant's text, and a special token of its own.
GRANITE = """
{%- set state = namespace(opening='You help.') %}
{%- if documents or controls %}{% set state.opening = 'Cite.' %}{% endif %}
{%- if tools %}{% set state.opening = state.opening + tools | tojson(ensure_ascii=True, sort_keys=True) %}{% endif %}
{{- state.opening }}
{%- for turn in messages %}
  {{- role_token ~ turn['role'].title() ~ role_token }}
  {%-generation%}{{ turn['content'] | default('-', boolean=true) }}{%endgeneration-%}
  {{- turn.get('tool_calls', []) | map(attribute='function') | list }}{{ pad_token }}
{%- endfor %}
"""

# Checks of the order of roles, compact JSON that is cut open again, and tools before the last question.
MISTRAL = """
{%- set questions = messages | selectattr('role', 'equalto', 'user') | list %}
{%- if not questions %}{{ raise_exception('A user must speak.') }}{% endif %}
{%- for turn in messages | rejectattr('role', 'in', ['system']) %}
  {%- if turn.role == 'user' %}
    {%- if tools is not none and turn == questions[-1] %}[TOOLS]{{ tools | tojson(separators=(',', ':')) }}{% endif %}
    {{- '[INST] ' + turn.content + '[/INST]' }}
  {%- elif turn.tool_calls is defined and turn.tool_calls is not none %}
    {%- for call in turn.tool_calls %}
      {%- if call.id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}
      {{- (call.function | tojson)[:-1] + ', "id": "' + call.id + '"}' }}
    {%- endfor %}
  {%- else %}
    {{- ' ' + turn.content | string }}{{ turn.tool_call_id }}{{ eos_token }}
  {%- endif %}
{%- endfor %}
"""

# Reasoning is cut out of earlier turns with the methods of Python's texts.
DEEPSEEK = """
{%- for turn in messages %}
  {%- set said = turn['content'] if turn['content'] is string else '' %}
  {%- if '</think>' in said %}
    {%- set thought, _, answer = said.partition('</think>') %}
    {{- thought.removeprefix('<think>').strip('\\n').rsplit(None, 1) }}{{ said.index('</think>') }}
    {{- said.rsplit('</think>', maxsplit=1)[-1].lstrip() }}{{ answer.removesuffix('.').split(sep=' ') | length }}
  {%- else %}
    {{- '<｜' + turn['role'] + '｜>' + said }}{{ turn.reasoning_content }}
  {%- endif %}
  {%- for call in turn['tool_calls'] or [] %}
    {%- set arguments = call['function']['arguments'] %}
    {{- '```json\\n' + (arguments if arguments is string else arguments | tojson) + '\\n```' }}
  {%- endfor %}
{%- endfor %}
"""

# Schemas as TypeScript through a recursive macro, and channels for reasoning.
GPT_OSS = """
{%- macro type_of(schema) -%}
  {%- if schema.type == 'array' -%}{{ type_of(schema['items']) }}[]
  {%- elif schema.enum -%}"{{ schema.enum | join('" | "') }}"
  {%- else -%}{{ {'integer': 'number'}.get(schema.type, schema.type) }}
  {%- endif -%}
{%- endmacro -%}
{%- for tool in tools or [] %}
  {%- for name, schema in tool.function.parameters.properties.items() %}
    {{- name }}{{ '?' if name not in (tool.function.parameters.required or []) }}: {{ type_of(schema) }}
    {%- if schema.default is defined %} // {{ schema.default | tojson }} {{ schema.default }}{% endif %};
  {%- endfor %}
{%- endfor %}
{%- for turn in messages %}
  {%- set later = namespace(answer=false) %}
  {%- for other in messages[loop.index:] %}
    {%- if other.role == 'assistant' and 'tool_calls' not in other %}{% set later.answer = true %}{% break %}{% endif %}
  {%- endfor %}
  {%- if 'thinking' in turn and not later.answer %}<analysis>{{ turn.thinking }}{% endif %}
  {{- '<' ~ turn.role ~ '>' }}{{ turn.content }}{{ turn.tool_calls[0].function.arguments if turn.tool_calls }}
{%- endfor %}
"""

TEMPLATES: dict[str, Any] = {
    "Qwen3-Coder": QWEN3_CODER,
    "Llama 3": LLAMA3,
    "Granite": GRANITE,
    "Mistral": MISTRAL,
    "DeepSeek": DEEPSEEK,
    "gpt-oss": GPT_OSS,
    "named": [{"name": "default", "template": DEEPSEEK}, {"name": "tool_use", "template": GPT_OSS}],
}

PROPERTIES = {
    "town": {"type": "string", "description": 'Köln\'s <b> & "𝄞"\n'},
    "unit": {"type": "string", "enum": ["C", "F"], "default": None},
    "days": {"type": "array", "items": {"type": "integer"}, "default": []},
    "step": {"type": "number", "minimum": 1e-7, "maximum": 1e16, "default": 2.0, "nullable": True},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["town"]}
TOOLS = [{"type": "function", "function": {"name": "forecast", "parameters": PARAMETERS}}]
ARGUMENTS = {"town": "Köln", "days": [1, 2.5e-5, "it's", None], "options": {"wind": False}, "exact": True}
QUESTION = {"role": "user", "content": " Will it rain in Köln?\n"}


def with_call(arguments: Any) -> dict[str, Any]:
    call = {"id": "call00001", "type": "function", "function": {"name": "forecast", "arguments": arguments}}
    calling = {"role": "assistant", "content": None, "reasoning": "Look it up.", "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "call00001", "content": '{"rain": 0.8}'}
    return {"messages": [QUESTION, calling, result], "tools": TOOLS}


def chats(family: str) -> dict[str, dict[str, Any]]:
    answer = {
        "role": "assistant",
        "content": "<think>\nIt is grey  today\n</think>\n\nMost likely.",
        "tool_calls": None,
    }
    found: dict[str, dict[str, Any]] = {
        "question": {"messages": [QUESTION]},
        "turns": {"messages": [{"role": "system", "content": "Be brief."}, QUESTION, answer, QUESTION]},
        "call": with_call(ARGUMENTS),
    }
    # In transformers, that template fails on arguments that are kept as text.
    if family != "Qwen3-Coder":
        found["call as text"] = with_call(json.dumps(ARGUMENTS))
    return found


def write_model(folder: Path, template: Any) -> None:
    shutil.copytree(MODEL, folder, ignore=shutil.ignore_patterns("*.jinja"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"chat_template": template, "bos_token": "<|endoftext|>", "role_token": "<|im_start|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def our_prompts(binary: str, folder: Path, cases: dict[str, dict[str, Any]]) -> dict[str, list[int]]:
    suite, receipt = folder / "suite.json", folder / "receipt.json"
    listed = [{"id": name, "language": "en", "split": "heldout", "target": [1], **chat} for name, chat in cases.items()]
    suite.write_text(json.dumps({"version": 1, "cases": listed}))
    model = folder / "model"
    command = [binary, "score", model, model, "--suite", suite, "--no-gates", "--receipt", receipt]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(done.stderr.strip())
    # The target and the end token follow each prompt.
    return {case["id"]: case["tokens"][:-2] for case in json.loads(receipt.read_text())["cases"]}


def differences(binary: str, family: str, folder: Path) -> list[str]:
    write_model(folder / "model", TEMPLATES[family])
    try:
        ours = our_prompts(binary, folder, chats(family))
    except RuntimeError as error:
        return [f"{family}: {error}"]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder / "model")
    found = []
    for name, chat in chats(family).items():
        theirs = tokenizer.apply_chat_template(chat["messages"], tools=chat.get("tools"), add_generation_prompt=True)
        if ours[name] != theirs["input_ids"]:
            texts = tokenizer.batch_decode([ours[name], theirs["input_ids"]])
            found.append(f"{family}, {name}:\n  ours   {texts[0]!r}\n  theirs {texts[1]!r}")
    return found


def main() -> None:
    found = []
    for family in TEMPLATES:
        with tempfile.TemporaryDirectory() as folder:
            found += differences(sys.argv[1], family, Path(folder))
    if found:
        sys.exit("\n".join(found))
    print(f"chats: {len(TEMPLATES)} templates give transformers' tokens")


if __name__ == "__main__":
    main()
