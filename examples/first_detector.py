"""From a DataFrame to a report and a scored answer. The model is 270 MB, and a CPU will do."""

import random

import pandas as pd

import layermix

# Your own rows go here. These say where a parcel went, and half of the answers get it wrong.
cities = ["Riga", "Lima", "Oslo", "Cairo", "Tokyo", "Perth", "Quito", "Dakar"]
pick, rows = random.Random(0), []
for parcel in range(100):
    right, wrong = pick.sample(cities, 2)
    asked = {
        "context": f"Parcel {parcel} left on Monday and was delivered in {right}.",
        "question": f"Where did parcel {parcel} go?",
    }
    rows.append(asked | {"answer": f"It went to {right}.", "hallucinated": False})
    rows.append(asked | {"answer": f"It went to {wrong}.", "hallucinated": True})
frame = pd.DataFrame(rows)

run = layermix.train(frame, llm="HuggingFaceTB/SmolLM2-135M-Instruct", output="runs/first")
print(run)
print("The report is", run.report)

context = "Parcel 512 left on Friday and was delivered in Madrid."
answers = ["It went to Madrid.", "It went to Boston."]
scores = run.detector.score("Where did parcel 512 go?", answers, contexts=context)
for answer, score, flagged in zip(answers, scores, run.detector.flags(scores), strict=True):
    print(f"{score:.2f} {'flagged' if flagged else 'passed '} {answer}")
