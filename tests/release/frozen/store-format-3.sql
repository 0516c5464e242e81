-- An account store as format 3 writes it. Never change this file: every later version must open it.
PRAGMA user_version = 3;
BEGIN TRANSACTION;
CREATE TABLE accounts (
        name TEXT PRIMARY KEY,
        identity TEXT NOT NULL UNIQUE,
        login TEXT NOT NULL,
        enabled INTEGER NOT NULL,
        priority INTEGER NOT NULL,
        ceiling REAL NOT NULL,
        allow_paid INTEGER NOT NULL,
        dead TEXT,
        standing TEXT NOT NULL DEFAULT '{}'
    , folders TEXT NOT NULL DEFAULT '[]', folder_ids TEXT NOT NULL DEFAULT '{}', serves_until REAL NOT NULL DEFAULT 0);
INSERT INTO "accounts" VALUES('work','d6cc0a088c07683c65cd266860cab8d9/workspace','{"tokens": {"access_token": "access", "refresh_token": "refresh", "account_id": "workspace"}, "unknown": "kept"}',1,2,80.0,0,NULL,'{"limits":{"codex":{"windows":[{"minutes":300,"reset_at":1900000000,"used_percent":12.5}],"seen_at":1000.0,"cooldown":{"until":5.0,"reason":"usage limit","is_limit":true,"resets_at":5,"is_doubt":false}},"credits":{"seen_at":1000.0,"label":"1"},"model:big":{"seen_at":0.0,"models":["big"],"cooldown":{"until":6.0,"reason":"no","is_limit":false,"resets_at":null,"is_doubt":false}}},"plan":"pro","checked_at":1000.0}','["/srv/work"]','{"/srv/work": "1:2"}',0.0);
INSERT INTO "accounts" VALUES('key','2c70e12b7a0646f92279f427c7b38e73/','{"auth_mode": "apikey", "OPENAI_API_KEY": "key"}',0,0,100.0,1,'refused','{}','[]','{}',7.0);
CREATE TABLE pins (session TEXT PRIMARY KEY, used_at REAL NOT NULL, pin TEXT NOT NULL);
INSERT INTO "pins" VALUES('session',1000.0,'{"account":"work","folders":["/srv/work/shop"],"model":"big","moved":true,"refused":{"work":["rs_1"]},"used_at":1000.0}');
CREATE INDEX pins_by_age ON pins (used_at);
COMMIT;
