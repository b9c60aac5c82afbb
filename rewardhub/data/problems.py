"""Problems, under the field names that public data sets give them."""

import hashlib
import json
import logging
from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AliasChoices, AliasPath, BaseModel, BeforeValidator, Field, StringConstraints

from rewardhub.data.records import Columns, Record, read_records
from rewardhub.errors import InputError
from rewardhub.plumbing.config import validate
from rewardhub.types import Group, IoTest, answer_text
from rewardhub.verifiers.answers import final_answer

log = logging.getLogger(__name__)

_PROBLEM_NAMES = ("problem", "question", "prompt")
_ANSWER_NAMES = ("answer", "ground_truth", "reward_model.ground_truth")


def _number_as_text(value: Any) -> Any:
    if value != value:
        return None
    return answer_text(value) if type(value) in (int, float, Decimal) else value


def _chat_as_text(value: Any) -> Any:
    """A system message stays, before the user's, because it often says how to write the answer."""
    if not isinstance(value, list):
        return value
    texts = []
    for message in value:
        match message:
            case {"role": "system" | "developer" | "user", "content": str(text)}:
                texts.append(text)
            case {"role": "system" | "developer" | "user", "content": list(parts)} if all(map(_is_text, parts)):
                texts.append("".join(part["text"] for part in parts))
            case _:
                raise ValueError("a chat prompt can hold only system and user messages of text")
    return "\n\n".join(filter(None, texts))


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


class _CallTestsError(InputError):
    pass


def _tests(value: Any, where: str) -> Any:
    """Also as DeepCoder has them: JSON text, of a list of pairs or of parallel `inputs` and `outputs`."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except ValueError:
            raise InputError(f"{where}: tests: expected a list, or one as JSON text") from None
    for test in value if isinstance(value, list) else [value]:
        if isinstance(test, dict) and (test.get("fn_name") or test.get("testtype") == "functional"):
            raise _CallTestsError(
                f"{where}: tests: these pairs are of a function's arguments; write them as assertions"
            )
    match value:
        case {"inputs": list(inputs), "outputs": list(outputs)} if len(inputs) == len(outputs):
            return [{"input": _joined(i), "output": _joined(o)} for i, o in zip(inputs, outputs, strict=True)]
    return value


def _joined(lines: Any) -> Any:
    return "\n".join(map(str, lines)) if isinstance(lines, list) else lines


class _ProblemRow(BaseModel):
    problem: Annotated[str, StringConstraints(pattern=r"\S"), BeforeValidator(_chat_as_text)] = Field(
        validation_alias=AliasChoices(*_PROBLEM_NAMES)
    )
    answer: Annotated[str | None, BeforeValidator(_number_as_text)] = Field(
        None, validation_alias=AliasChoices(*_ANSWER_NAMES, AliasPath("reward_model", "ground_truth"))
    )
    reference: Annotated[str | None, BeforeValidator(_number_as_text)] = Field(
        None, validation_alias=AliasChoices("reference", "solution")
    )
    tests: list[str | IoTest] | None = None


class _HumanEvalRow(BaseModel):
    prompt: str
    canonical_solution: str
    test: str
    entry_point: str


def problem_of(record: Record) -> Group:
    """The problem in a row, without rollouts."""
    # A null, an empty cell or pandas' NaN is a missing field, which must not hide the same field under another name.
    fields = {name: value for name, value in record.fields.items() if value not in (None, "") and value == value}
    if "entry_point" in fields and "canonical_solution" in fields:
        task = validate(_HumanEvalRow, fields, record.where)
        solution = f"```python\n{task.prompt}{task.canonical_solution}\n```"
        return Group(task.prompt, reference=solution, tests=[f"{task.test}\ncheck({task.entry_point})"])
    if fields.keys().isdisjoint(_PROBLEM_NAMES):
        remedy = f"if it is one of {', '.join(record.fields)}, map that column to it" if fields else "the row is empty"
        raise InputError(f"{record.where}: problem: Field required; {remedy}")
    row = validate(_ProblemRow, fields | {"tests": _tests(fields.get("tests"), record.where)}, record.where)
    answer, reference = row.answer, row.reference
    if answer and "\n" in answer.strip() and (stated := final_answer(answer)):  # GSM8K's is a worked solution
        answer, reference = stated, reference or answer
    if reference == answer:  # DAPO-Math's `solution` is only the answer again
        reference = None
    if answer is None and reference and "\\boxed" in reference:  # MATH's is only in its solution
        answer = final_answer(reference)
    return Group(row.problem, answer=answer, reference=reference, tests=row.tests or ())


def read_problems(source: str, columns: Columns | None = None) -> list[Group]:
    problems, left_out = [], []
    for record in read_records(source, columns):
        try:
            problems.append(problem_of(record))
        except _CallTestsError as error:
            left_out.append(str(error))
    if left_out and not problems:
        raise InputError(left_out[0])
    if left_out:
        log.warning("left out %d problems, such as %s", len(left_out), left_out[0])
    return problems


def digest_of(problems: Iterable[Group]) -> str:
    """Identifies problems by their content and order, whatever file they came from."""
    digest = hashlib.sha256()
    for p in problems:
        tests = [test if isinstance(test, str) else [test.input, test.output] for test in p.tests]
        digest.update(json.dumps([p.problem, p.answer, p.reference, tests]).encode())
    return f"sha256:{digest.hexdigest()[:16]}"
