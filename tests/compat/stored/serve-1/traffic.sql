CREATE TABLE replies (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    created REAL NOT NULL,
    version INTEGER NOT NULL,
    state TEXT NOT NULL DEFAULT 'unrated',
    reward REAL,
    rated REAL,
    step INTEGER,
    reason TEXT,
    metadata TEXT NOT NULL,
    call TEXT NOT NULL
);
CREATE INDEX by_state ON replies (state, version, created);
CREATE INDEX by_age ON replies (created);
PRAGMA user_version = 1;
INSERT INTO replies VALUES (1, 'chatcmpl-1', 1798000000.0, 2, 'waiting', 1.0, 1798000060.0, NULL, NULL, '{"answer": "7"}',
'{"text":"7","finish_reason":"stop","opened_reasoning":false,"tools":null,"context_tokens":3,"sampled_tokens":2,"messages":[{"role":"user","content":"3 + 4?"}],"context_ids":[5,6,7],"sampled_ids":[8,2],"logprobs":[-0.25,-0.5],"versions":[2,2],"train":true}');
