PRAGMA user_version = 2;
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
        standing TEXT NOT NULL DEFAULT '{}',
        folders TEXT NOT NULL DEFAULT '[]'
    );
INSERT INTO "accounts" VALUES('personal','user-personal/workspace-personal','{"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": {"id_token": "eyJhbGciOiJub25lIn0.eyJleHAiOiAxNzk4ODQyMzM4LCAiZW1haWwiOiAicGVyc29uYWxAZXhhbXBsZS5jb20iLCAiaHR0cHM6Ly9hcGkub3BlbmFpLmNvbS9hdXRoIjogeyJjaGF0Z3B0X2FjY291bnRfaWQiOiAid29ya3NwYWNlLXBlcnNvbmFsIiwgImNoYXRncHRfdXNlcl9pZCI6ICJ1c2VyLXBlcnNvbmFsIiwgImNoYXRncHRfcGxhbl90eXBlIjogInBybyIsICJjaGF0Z3B0X2NvbXB1dGVfcmVzaWRlbmN5IjogIm5vX2NvbnN0cmFpbnQifX0.AUWX4VSwOUIWXnTx3_RxUA", "access_token": "eyJhbGciOiJub25lIn0.eyJleHAiOiAxNzk4ODQyMzM4LCAiZW1haWwiOiAicGVyc29uYWxAZXhhbXBsZS5jb20iLCAiaHR0cHM6Ly9hcGkub3BlbmFpLmNvbS9hdXRoIjogeyJjaGF0Z3B0X2FjY291bnRfaWQiOiAid29ya3NwYWNlLXBlcnNvbmFsIiwgImNoYXRncHRfdXNlcl9pZCI6ICJ1c2VyLXBlcnNvbmFsIiwgImNoYXRncHRfcGxhbl90eXBlIjogInBybyIsICJjaGF0Z3B0X2NvbXB1dGVfcmVzaWRlbmN5IjogIm5vX2NvbnN0cmFpbnQifX0._RJ34hqmzuP5a0RKou8u0Q", "refresh_token": "rt_de7792d7e2234384e8dc6eafb9118866", "account_id": "workspace-personal"}, "last_refresh": "2099-01-01T00:00:00Z"}',1,1,100.0,0,NULL,'{"limits":{"codex":{"windows":[{"minutes":300,"reset_at":1798759538,"used_percent":100.0},{"minutes":10080,"reset_at":1799018738,"used_percent":0.0}],"seen_at":1798755938.9750316,"cooldown":{"until":1798759538,"reason":"usage limit","is_limit":true,"resets_at":1798759538,"is_doubt":false}},"credits":{"reached":true,"seen_at":1798755938.8420258,"models":[]},"codex_bengalfox":{"windows":[{"minutes":300,"reset_at":1798759538,"used_percent":0.0}],"seen_at":1798755938.8420258,"label":"gpt-5.3-codex-spark","models":[]}},"plan":"pro","checked_at":1798755938.974713,"usage_at":1798755938.8420258,"reset_credits":0}','[]');
INSERT INTO "accounts" VALUES('work','user-work/workspace-work','{"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": {"id_token": "eyJhbGciOiJub25lIn0.eyJleHAiOiAxNzk4ODQyMzM4LCAiZW1haWwiOiAid29ya0BleGFtcGxlLmNvbSIsICJodHRwczovL2FwaS5vcGVuYWkuY29tL2F1dGgiOiB7ImNoYXRncHRfYWNjb3VudF9pZCI6ICJ3b3Jrc3BhY2Utd29yayIsICJjaGF0Z3B0X3VzZXJfaWQiOiAidXNlci13b3JrIiwgImNoYXRncHRfcGxhbl90eXBlIjogInBybyIsICJjaGF0Z3B0X2NvbXB1dGVfcmVzaWRlbmN5IjogIm5vX2NvbnN0cmFpbnQifX0.7HFdtaGyZUBt0kuLmAA-wg", "access_token": "eyJhbGciOiJub25lIn0.eyJleHAiOiAxNzk4ODQyMzM4LCAiZW1haWwiOiAid29ya0BleGFtcGxlLmNvbSIsICJodHRwczovL2FwaS5vcGVuYWkuY29tL2F1dGgiOiB7ImNoYXRncHRfYWNjb3VudF9pZCI6ICJ3b3Jrc3BhY2Utd29yayIsICJjaGF0Z3B0X3VzZXJfaWQiOiAidXNlci13b3JrIiwgImNoYXRncHRfcGxhbl90eXBlIjogInBybyIsICJjaGF0Z3B0X2NvbXB1dGVfcmVzaWRlbmN5IjogIm5vX2NvbnN0cmFpbnQifX0.pTsNpPYLUwugda82_CubWQ", "refresh_token": "rt_1b478b78c1d74f36e8ecdefe5d847f3e", "account_id": "workspace-work"}, "last_refresh": "2099-01-01T00:00:00Z"}',1,0,80.0,0,NULL,'{"limits":{"codex":{"windows":[{"minutes":300,"reset_at":1798759538,"used_percent":37.0},{"minutes":10080,"reset_at":1799018738,"used_percent":0.0}],"seen_at":1798755938.8551579},"credits":{"reached":true,"seen_at":1798755938.8551579},"codex_bengalfox":{"windows":[{"minutes":300,"reset_at":1798759538,"used_percent":0.0}],"seen_at":1798755938.8551579,"label":"gpt-5.3-codex-spark"}},"plan":"pro","checked_at":1798755938.8551579,"usage_at":1798755938.8551579,"reset_credits":0}','[]');
INSERT INTO "accounts" VALUES('key','69c92b8a1f26c7ac5e4763bd7d3026b1/','{"auth_mode": "apikey", "OPENAI_API_KEY": "not-a-key"}',0,-1,100.0,1,NULL,'{}','["/srv/work"]');
CREATE TABLE pins (session TEXT PRIMARY KEY, used_at REAL NOT NULL, pin TEXT NOT NULL);
INSERT INTO "pins" VALUES('f83bd3978c7c5aa87c4b9fd39e61d6db',1.79875593899724650387e+09,'{"account":"work","folders":[],"model":"gpt-5.5","moved":true,"refused":{},"used_at":1798755938.9972465}');
INSERT INTO "pins" VALUES('5f630bfcf3f06d1185e72769da02530a',1.7987559394790320396e+09,'{"account":"work","folders":[],"model":"gpt-5.5","moved":false,"refused":{},"used_at":1798755939.479032}');
CREATE INDEX pins_by_age ON pins (used_at);
COMMIT;
