"""The papers' own figures. Each row is its place in the table, its model, then its scores."""

PUBLISHED: dict[str, list[tuple]] = {
    # Hop1, Hop2, multi-hop
    "jiang-table2": [
        ("overall", "UnifiedQA", 32.91, 49.13, 33.25),
        ("composition", "UnifiedQA", 47.49, 38.67, 33.40),
        ("conjunction", "UnifiedQA", 22.49, 63.30, 38.01),
        ("superlative", "UnifiedQA", 16.23, 48.69, 21.99),
        ("comparative", "UnifiedQA", 15.53, 25.57, 8.68),
        ("overall", "RAG", 58.72, 65.11, 60.32),
        ("composition", "RAG", 76.23, 61.24, 60.51),
        ("conjunction", "RAG", 25.12, 78.82, 66.50),
        ("superlative", "RAG", 13.33, 76.67, 53.33),
        ("comparative", "RAG", 17.65, 35.29, 26.47),
    ],
    "jiang-table3": [
        ("ComplexWebQuestions to HotpotQA", "UnifiedQA", 1.70, 1.30, 1.20),
        ("ComplexWebQuestions to HotpotQA", "RAG", 31.55, 21.66, 6.15),
    ],
    "jiang-table6": [
        ("Default", "UnifiedQA", 0.71, 15.37, 6.56),
        ("S-NL", "UnifiedQA", 33.28, 49.33, 17.02),
        ("S-NL+Concat", "UnifiedQA", 31.91, 48.25, 25.69),
        ("SM-SPARQL", "UnifiedQA", 19.04, 34.67, 24.84),
        ("Combo", "UnifiedQA", 32.76, 48.51, 27.14),
        ("SM-NL", "UnifiedQA", 32.91, 49.13, 33.25),
        ("Default", "RAG", 7.99, 12.65, 7.62),
        ("S-NL", "RAG", 59.83, 68.55, 34.03),
        ("S-NL+Concat", "RAG", 61.06, 64.13, 53.93),
        ("SM-SPARQL", "RAG", 49.51, 58.48, 51.60),
        ("Combo", "RAG", 57.37, 62.53, 53.07),
        ("SM-NL", "RAG", 58.72, 65.11, 60.32),
    ],
    # Hop1 and Hop2 of each of: the chain, the multi-hop prompts, their consistency
    "jiang-table5": [
        ("overall", "UnifiedQA", 32.48, 32.23, 30.78, 31.40, 50.81, 36.12),
        ("composition", "UnifiedQA", 51.87, 33.97, 48.51, 32.13, 58.92, 43.24),
        ("conjunction", "UnifiedQA", 17.73, 34.68, 17.54, 34.68, 44.46, 33.51),
        ("superlative", "UnifiedQA", 13.09, 24.08, 11.52, 23.04, 38.74, 26.70),
        ("comparative", "UnifiedQA", 13.24, 9.59, 12.79, 10.50, 47.49, 11.42),
        ("overall", "RAG", 56.51, 62.65, 61.92, 58.11, 79.61, 65.48),
        ("composition", "RAG", 73.86, 60.88, 76.78, 54.48, 86.47, 67.46),
        ("conjunction", "RAG", 23.65, 74.38, 30.05, 72.41, 67.98, 68.47),
        ("superlative", "RAG", 13.33, 60.00, 33.33, 56.67, 60.00, 43.33),
        ("comparative", "RAG", 11.76, 23.53, 38.24, 32.35, 55.88, 35.29),
    ],
    # P(s = 1 | s1 s2), as far as the text of section 3.2 gives it
    "jiang-buckets": [
        ("hops 01", "UnifiedQA", 46),
        ("hops 11", "UnifiedQA", 85),
        ("hops 01", "RAG", 75),
        ("hops 11", "RAG", 88),
    ],
    # BLEU-1 to BLEU-4, ROUGE-L, METEOR
    "nene-table1": [
        ("gold", "ASs2s-a", 37.67, 23.79, 17.21, 12.59, 33.21, 17.45),
        ("gold", "SemQG", 39.92, 26.73, 18.73, 14.71, 35.63, 19.29),
        ("gold", "F+R+A", 37.97, None, None, 15.41, 35.12, 19.61),
        ("gold", "SGGDQ (DP)", 40.55, 27.21, 20.13, 15.53, 36.94, 20.15),
        ("gold", "ADDQG", 44.34, 31.32, 22.68, 17.54, 38.09, 20.56),
        ("gold", "QA4QG (large)", 49.55, 37.91, 30.79, 25.70, 46.48, 27.44),
        ("gold", "NENE (base)", 49.62, 40.1, 32.48, 26.22, 49.14, 37.22),
        ("full context", "MulQG", 40.15, 26.71, 19.73, 15.2, 35.3, 20.51),
        ("full context", "GATE", None, None, None, 20.02, 39.49, 22.40),
        ("full context", "LowResourceQG", None, None, None, 19.07, 39.41, 19.16),
        ("full context", "QA4QG (base)", 43.72, 31.54, 24.47, 19.68, 40.44, 24.55),
        ("full context", "QA4QG (large)", 46.45, 33.83, 26.35, 21.21, 42.44, 25.53),
        ("full context", "NENE (base)", 44.40, 33.46, 25.14, 19.01, 42.61, 32.93),
    ],
    # BLEU-1, ROUGE-L, METEOR
    "nene-table2": [
        ("Ranker", "NENE (base)", 33.47, 32.55, 25.21),
        ("with non-essential", "NENE (base)", 43.29, 41.80, 31.90),
        ("and order-agnostic", "NENE (base)", 44.40, 42.61, 32.93),
    ],
    # F1, EM
    "nene-table3": [
        ("Anchor", "NENE (base)", 20.59, 21.47),
        ("with positive", "NENE (base)", 72.40, 41.18),
        ("and easy negative", "NENE (base)", 74.43, 44.25),
        ("and hard negative", "NENE (base)", 74.56, 44.25),
    ],
}
