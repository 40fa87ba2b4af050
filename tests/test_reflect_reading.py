"""Logs in each layout give the same trajectory, and broken ones say where they are broken."""

import json
from collections import Counter

import pandas as pd
import pytest

from irds.reflection.readers import read_logs
from irds.reflection.trajectories import fields
from irds.runs.messages import IrdsError

CHAT = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Four, café."}]
ROW = {"task_id": "sum", "success": True, "messages": CHAT}


def read(tmp_path, text, name="log.jsonl", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_logs([tmp_path / name], **options)


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("log.jsonl", "\ufeff" + lines(ROW).replace("\n", "\r\n\r\n")),
        ("log.json", json.dumps([ROW], indent=2)),
        ("log.JSON", json.dumps({"data": [ROW]})),
        ("log.json", lines({"Messages": json.dumps(CHAT), "Success": "TRUE"})),
        ("log.jsonl", lines({"traj": CHAT, "reward": 1.0})),
        ("log.jsonl", lines({"prompt": "Two and two?", "completion": "Four, café.", "reward": "1"})),
        ("log.jsonl", lines({"prompt": CHAT[:1], "completion": CHAT[1:], "is_correct": 1})),
        (
            "log.jsonl",
            lines({**ROW, "messages": [{**m, "content": [{"type": "text", "text": m["content"]}]} for m in CHAT]}),
        ),
        (
            "log.jsonl",
            lines(
                {
                    "conversations": [
                        {"from": "human", "value": "Two and two?"},
                        {"from": "gpt", "value": "Four, café."},
                    ],
                    "score": 1,
                }
            ),
        ),
        ("log.csv", "prompt;response;reward\nTwo and two?;Four, café.;1\n"),
        ("log.parquet", pd.DataFrame([ROW]).to_parquet()),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_every_layout_gives_the_same_trajectory(tmp_path, name, text):
    (found,) = read(tmp_path, text, name)
    assert (found.messages, found.success) == (CHAT, True)


def test_no_outcome_is_unknown_until_declared(tmp_path):
    text = lines({"messages": CHAT}, {"messages": CHAT, "success": False}, {"messages": CHAT, "reward": 0.5})
    assert [found.success for found in read(tmp_path, text)] == [None, False, None]
    assert [found.success for found in read(tmp_path, text, all_successful=True)] == [True, False, None]
    assert [found.success for found in read(tmp_path, text, threshold=0.5)] == [None, False, True]


def test_parts_become_reasoning_calls_and_results(tmp_path):
    parts = [
        {"type": "thinking", "thinking": "Add."},
        {"type": "tool_use", "id": "c", "name": "add", "input": {"a": 2}},
    ]
    result = [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "4"}]}]
    messages = [CHAT[0], {"role": "assistant", "content": parts}, {"role": "user", "content": result}]
    (found,) = read(tmp_path, lines({"messages": messages}))
    assert fields(found.messages[1]) == {"reasoning_content": "Add."}
    assert (found.actions[0].name, found.actions[0].arguments) == ("add", {"a": 2})
    assert found.messages[2] == {"role": "tool", "tool_call_id": "c", "content": "4"}


def test_each_swe_run_is_joined_to_its_own_report(tmp_path):
    mini = {"trajectory_format": "mini-swe-agent-1", "messages": [*CHAT, {"role": "exit", "content": "diff"}]}
    for run, key in (("first", "resolved_ids"), ("second", "unresolved_ids")):
        (tmp_path / run / "x__y-1").mkdir(parents=True)
        (tmp_path / run / "x__y-1" / "x__y-1.traj.json").write_text(json.dumps(mini))
        (tmp_path / run / "x__y-2.traj").write_text(json.dumps({"history": CHAT, "info": {"exit_status": "submitted"}}))
        (tmp_path / run / "report.json").write_text(json.dumps({key: ["x__y-1"], "error_ids": ["x__y-2"]}))
    outcomes = [(found.task_id, found.success) for found in read_logs([tmp_path])]
    assert outcomes == [("x__y-1", True), ("x__y-2", None), ("x__y-1", False), ("x__y-2", None)]


def test_reflexion_reprints_and_gold_answers_are_left_out(tmp_path):
    episode = "Question: Who?\n{}Thought 1: Hm.\nAction 1: Finish[Ada]\nObservation 1: Done\nCorrect answer: SECRET\n\n"
    trials = [
        ("INCORRECT", ""),
        ("CORRECT", "Reflections:\n- I guessed.\n"),
        ("CORRECT", "Reflections:\n- I guessed.\n"),
    ]
    text = "".join(f"---- BEGIN {verdict} AGENTS ----\n\n{episode.format(notes)}" for verdict, notes in trials)
    failure, success = read(tmp_path, text.replace("\n", "\r\n"), "log.txt")
    assert (failure.success, success.success, failure.group) == (False, True, success.group)
    assert "SECRET" not in str(success.messages) and "I guessed." in success.messages[1]["content"]


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("log.jsonl", lines(ROW) + '{"messages": [\n' + lines(ROW), "line 2: not valid JSON"),
        ("log.jsonl", lines(ROW, ROW, {"note": 1}), "line 3: not a trajectory"),
        ("log.jsonl", lines(ROW, {"messages": []}), "line 2: the messages must be"),
        ("log.jsonl", lines({"messages": [{"role": "usr", "content": ""}]}), "line 1: message 0 .* 'usr'"),
        ("log.jsonl", lines({"messages": [{"role": "assistant", "tool_calls": [{}]}]}), "line 1: .* no function name"),
        ("log.jsonl", lines({**ROW, "success": "perhaps"}), "line 1: its success is 'perhaps'"),
        ("log.jsonl", lines({**ROW, "spans": [{"message": 1, "start": 0, "end": 99, "kind": "diagnostic"}]}), "span 0"),
        ("log.jsonl", lines({**ROW, "spans": [{"message": 0, "start": 0, "end": 3, "kind": "diagnostic"}]}), "span 0"),
        ("log.jsonl", lines({"messages": CHAT, "reward": 7}), "--reward-threshold"),
        ("log.jsonl", lines(ROW).encode() + b'{"a": "\xe9"}\n', "line 2: not UTF-8"),
        ("log.json", "[\n" + json.dumps(ROW) + ',\n{"messages": 3}\n]', "line 3: the messages must be"),
        ("log.json", "[\n" + json.dumps(ROW) + ",\n", "not closed"),
        ("log.jsonl", "", "no trajectory"),
    ],
    ids=lambda value: value if len(value) < 36 else "",
)
def test_a_broken_record_names_its_place(tmp_path, name, text, expected):
    with pytest.raises(IrdsError, match=f"{name}.*{expected}") as caught:
        read(tmp_path, text, name)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("corpus", "outcomes", "mixed_tasks"),
    [
        ("agentrx", {False: 29}, 0),
        ("alfworld_inline", {True: 2, False: 8}, 0),
        ("r1_traces", {True: 12, False: 12}, 6),
        ("reflexion/hotpotqa_react.txt", {True: 51, False: 275}, 19),
        ("swe_agent", {None: 2}, 0),
        ("tau_bench", {True: 84, False: 116}, 26),
    ],
)
def test_public_logs_have_their_published_outcomes(shared_data, corpus, outcomes, mixed_tasks):
    found = read_logs([shared_data / "trajectories" / corpus])
    assert Counter(item.success for item in found) == outcomes
    assert (
        len({item.group for item in found if item.success} & {i.group for i in found if not i.success}) == mixed_tasks
    )


def test_a_float32_reward_reaches_the_threshold_that_it_equals(tmp_path):
    lines = [json.dumps({"task_id": "sum", "reward": reward, "messages": CHAT}) for reward in (0.699999988, 0.699)]
    assert [each.success for each in read(tmp_path, "\n".join(lines), threshold=0.7)] == [True, False]
