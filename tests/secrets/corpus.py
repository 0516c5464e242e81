"""What commands print, with made-up secrets, and ordinary lines that must stay. Both lists are model-labelled.

The secrets are made at run time, so that no scanner takes this file for a leak. In a template, `<p>` is a password with
signs, `<w>` one of small letters only, `<d>` a word with a number, `<k>` a random key, `<h>` a hexadecimal one,
`<b>` one in base64, `<i>` a UUID and `<u>` a user's name.
"""

import base64
import json
import random
import re
import string
import uuid
from collections.abc import Callable
from urllib.parse import quote, unquote

TEMPLATES = [
    # env, .env and shell scripts
    *[
        "DB_PASS=<p>",
        "DB_PASS=<w>",
        "MYSQL_PWD=<d>",
        "SECRET_KEY_BASE=<h>",
        "ENCRYPTION_KEY=<b>",
        "PGPASSWORD=<w>",
        "SMTP_PW=<d>",
    ],
    *[
        "JWT_SECRET=<w>",
        "APP_KEY=base64:<b>",
        "MAILGUN_KEY=<k>",
        "CI_JOB_TOKEN=<k>",
        "HEROKU_API_KEY=<i>",
        "HASH_SALT=<k>",
    ],
    *["GPG_PASSPHRASE='<w>'", "API_KEY_STRIPE=<k>", "DB_PASSWORD_PROD=<p>", "REDIS_AUTH=<k>", "TF_VAR_db_password=<d>"],
    "WIFI_PASSWORD=<w> <w> <w>",
    'export ADMIN_PASSWORD="<w> <p>"',
    'declare -x NPM_TOKEN="<k>"',
    "PGPASSWORD=<d> psql -h db",
    "PASSWORD=${DB_PASSWORD:-<d>}",
    "$env:API_KEY = '<k>'",
    "ENV DB_PASSWORD <d>",
    ".env:3:DB_PASS=<w>",
    "+DB_PASS=<p>",
    "DB_PASSWORD=<d>;<w>",
    "DB_PASSWORD=<w>&<d>",
    "  POSTGRES_PASSWORD: <w>",
    "> X-Api-Key: <w>",
    # curl -v
    "> Authorization: Token <h>",
    "> authorization: Bearer <k>",
    "> Proxy-Authorization: Basic <b>",
    "> Authorization: <k>",
    "> X-Api-Key: <k>",
    "> PRIVATE-TOKEN: <k>",
    "> Ocp-Apim-Subscription-Key: <h>",
    "> Cookie: theme=dark; sid=<k>; csrftoken=<h>",
    "< set-cookie: _app=<k>; Path=/; HttpOnly",
    "> GET /v1/maps?key=<k>&q=rome HTTP/1.1",
    "curl -u admin:<p> localhost",
    "curl -b 'session=<k>' localhost",
    "curl -d 'user=bob&password=<w>' localhost",
    "localhost\tFALSE\t/\tTRUE\t0\tsid\t<k>",
    # URLs and connection strings
    "origin\thttps://bob:<d>@git.corp.test/a/b.git (fetch)",
    "origin\thttps://<h>@git.corp.test/a/b.git (push)",
    "DATABASE_URL=postgres://app:<w>@db.corp.test:5432/app",
    "redis://:<p>@cache:6379/0",
    "global.index-url='https://bob:<k>@packages.corp.test/simple'",
    "app:<d>@tcp(db:3306)/app",
    "jdbc:mysql://db/app?user=app&password=<d>&ssl=true",
    "Server=db;User Id=sa;Password=<d>;Encrypt=true",
    "Driver={SQL};Uid=sa;Pwd=<w>;",
    "host=db user=app password=<w> dbname=app",
    "DefaultEndpointsProtocol=https;AccountName=a;AccountKey=<b>;EndpointSuffix=core.test",
    "https://files.test/a?sv=2024&sig=<k>",
    "https://files.test/a?X-Amz-Expires=60&X-Amz-Signature=<h>",
    "https://hooks.slack.com/services/T0000AAAA/B0000BBBB/<k>",
    "https://discord.com/api/webhooks/123456789012/<k>",
    "WEBHOOK_URL=https://ci.corp.test/hooks/<k>",
    # ps and shell history
    "redis  812  redis-server *:6379 --requirepass <w>",
    "app --db-password=<p> --port 80",
    "vault login --token <k>",
    "java -Dspring.datasource.password=<d> -jar app.jar",
    "mysql -u root -p<d> app",
    "sshpass -p '<p>' ssh db",
    "redis-cli -h cache -a <w> ping",
    "docker login -u bob -p <d> registry.test",
    "keytool -list -storepass <w>",
    "openssl rsa -passin pass:<w> -in a.pem",
    "aws configure set aws_secret_access_key <k>",
    "CREATE USER app IDENTIFIED BY '<p>';",
    # docker, Kubernetes and other configuration
    '"Env": [\n  "POSTGRES_PASSWORD=<p>",\n  "PATH=/usr/bin"\n]',
    '"Cmd": [\n  "--requirepass",\n  "<w>"\n]',
    '{"auths": {"registry.test": {"auth": "<b>"}}}',
    "users:\n- name: dev\n  user:\n    token: <k>\n    client-key-data: <b>",
    "env:\n- name: DB_PASSWORD\n  value: <w>",
    '{"name":"API_TOKEN","value":"<k>"}',
    "db:\n  password: <w>\n  port: 5432",
    "db:\n  password: <p> # rotate",
    "client_secret: >-\n  <k>\nport: 1",
    '{"user": "bob", "password": "<w> <w>"}',
    "{'clientSecret': '<p>'}",
    "[client]\npassword = <w>",
    "aws_session_token = <b>",
    "//registry.test/:_authToken=<i>",
    "_auth=<b>",
    "spring.datasource.password=<w>",
    "PrivateKey = <b>",
    "<server><password><p></password></server>",
    '<add key="ApiKey" value="<k>" />',
    "define('DB_PASSWORD', '<p>');",
    'os.environ["API_KEY"] = "<k>"',
    'password: str = "<d>"',
    "machine git.test login bob password <w>",
    "port 6379\nrequirepass <w>",
    "# pgpass\ndb.test:5432:app:app:<d>",
    "Key         Value\npassword    <k>",
    # a value that stands apart from its name
    "client_secret:\n  <k>\nport: 1",
    "api_keys:\n  - <h>",
    "password: &shared <d>",
    'const apiKey =\n  "<h>";',
    'SECRET_KEY = (\n    "<h>"\n)',
    'secret = """\n<h>\n"""',
    "const secret = process.env.JWT_SECRET || '<d>';",
    '#define WIFI_PASSWORD "<d>"',
    'source.setPassword("<d>");',
    "storePassword '<d>'",
    "define( 'DB_PASSWORD', '<p>' );",
    "<key>API_KEY</key>\n\t<string><h></string>",
    "<name>db.password</name>\n  <value><w></value>",
    '<property name="connection.password"><d></property>',
    "<password><![CDATA[<p>]]></password>",
    '<meta-data android:name="app.API_KEY" android:value="<h>" />',
    '"db_password": {\n  "value": "<w>",\n  "type": "string"\n}',
    'variable "db_password" {\n  type    = string\n  default = "<w>"\n}',
    '{\n  "value": "<w>",\n  "name": "DB_PASSWORD"\n}',
    "ParameterKey=DBPassword,ParameterValue=<w>",
    "+  - name: DB_PASSWORD\n+    value: <w>",
    "app.yaml:12:- name: DB_PASSWORD\napp.yaml-13-  value: <w>",
    "    12\t- name: DB_PASSWORD\n    13\t  value: <w>",
    'Content-Disposition: form-data; name="password"\n\n<d>\n--x',
    "User name,Password,Link\nbob,<d>,none",
    " id | api_key\n----+---------\n  1 | <h>\n  2 | <h>",
    '"keyName": "key1",\n"permissions": "FULL",\n"value": "<k>"',
    '"user";"password"\n"bob";"<d>"',
    "args:\n  - --password\n  - <d>",
    "INSERT INTO users (name, password) VALUES ('bob', '<d>');",
    "Unseal Key 1: <k>",
    "twine upload -u bob -p <d> dist/*",
    "rabbitmqctl add_user app <d>",
    "sqlplus scott/<w>@db",
    'ConvertTo-SecureString "<w>" -AsPlainText',
    "A temporary password is generated for root: <p>",
    # logs and prose
    'level=info msg="login" user=bob password=<d> ok=true',
    "GENERATED ROOT PASSWORD: <k>",
    "The password is <d>.",
    # people
    "GET /invite?to=<u>%40corp.test",
    "file=%2Fhome%2F<u>%2Fnotes",
    "ls ~<u>/notes",
    "HOME=/home/<u>\nUSER=<u>\necho ~<u>",
    # odd values, and rarer spellings of the above
    "MARIADB_ROOT_PASSWORD: <w>",
    "      - POSTGRES_PASSWORD=<w>",
    "docker run -e DB_PASS=<w> -e A=1 img",
    "RABBITMQ_DEFAULT_PASS=<w>",
    "PASS=<w>",
    "PASSWORD=<w>_<w>",
    "DB_PASS=<w>.<w>",
    "DB_PASS=84736251",
    "DB_PASS=<w>(x9",
    "DB_PASS=$<w>9!",
    "DB_PASS=/<k>",
    "DB_PASS = <w>",
    "SECRET_KEY='django-insecure-<w>$(a%s=<k>'",
    'DB_PASS="<w>\\"<w>"',
    "DB_PASS=<w>;<w>",
    "DB_PASS=<w>é<w>",
    "DB_PASS=MyPassword<d>",
    "DB_PASS=supersecret<w>",
    "password: supersecret<w>",
    '{"password":"secret<w>"}',
    '{"password":84736251}',
    '{"token":"<w><w>"}',
    "token: <w><w>",
    "TOKEN=<w>",
    "  password: <w>-<w>",
    "  password: <w>_<w>",
    "password:<d>",
    "password=<w>, user=bob",
    "Password: <w>",
    "pass: <w>",
    '"pass": "<w>"',
    "Authorization: Token <w><w>",
    "Authorization: Bearer <w>",
    "X-Auth-Token: <w><w>",
    "Cookie: session=<w>",
    'Cookie: a="<k>"',
    '"set-cookie": ["sid=<k>; Path=/"]',
    "'cookie': 'sid=<k>'",
    "https://api.test/?key=<w>",
    "https://api.test/?apikey=<d>",
    "https://api.test/cb?code=<k>&state=1",
    "https://api.test/#access_token=<k>",
    "SENTRY_DSN=https://<h>@o1.ingest.test/1",
    "amqp://guest:<w>%40x@mq",
    "mongodb+srv://u:<p>@c0.test/db",
    "postgres://u:secret<w>@db/a",
    "AWS_SECRET_ACCESS_KEY=<b>",
    "secret_key     <k>      shared-credentials-file",
    "--api-key=<k>",
    "--password '<w> <w>'",
    "--pass <w>",
    "--secret <w>",
    "-password <w>",
    "Authorization: AWS4-HMAC-SHA256 Credential=x/2024, SignedHeaders=host, Signature=<h>",
    'Authorization: Digest username="a", response="<h>"',
    "oauth_token: <k>",
    "  :api_key: <k>",
    "password => '<w>'",
    "DB_PASS\t<w>",
    "| password | <d> |",
    "**Password:** `<d>`",
    "SLACK_WEBHOOK=https://chat.test/services/<k>",
    "https://hooks.slack.com/services/T000/B000/<w><w>",
    "echo '<d>' | docker login --password-stdin",
    "echo 'bob:<d>' | chpasswd",
    "OPENAI_KEY=<w><w>",
    "PIN=84736251",
    "AccountKey=<w><w>==",
    "smb://DOM;u:<d>@h",
    "wifi.psk:   <w>",
    '"api_keys": ["<k>"]',
    "auth=('bob', '<d>')",
    "mysql --user=root --password=<w> db",
    "C:\\Users\\<u>\\x",
    "C%3A%5CUsers%5C<u>%5Cx",
    "~<u>",
    "cwd is ~<u>",
    "/home/<u>/a\ndrwxr-xr-x 2 <u> <u> 4096 a\n<u>@box:~$ ls",
    "DB_PASS=<w>\r\nA=1",
    "DB_PASS=<k><k><k><k><k>",
    "PASSWORD=<w>,<w>",
    "NEW_RELIC_LICENSE_KEY=<h>",
    "DB_PASS=<w>{<w>}",
    "KEY=<k>",
    "password = '<w>' # x",
]

ORDINARY = """\
def login(user: str, password: str) -> Token:
    password: SecretStr
    password: Optional[str] = None
    self.password = password
    password = getpass.getpass("Password: ")
    password = entered
    token = tokens[index + 1]
    token = self.oauth2
    api_key = os.environ["API_KEY"]
    connect(host=host, password=pw, token=access_token)
        password=settings.DB_PASSWORD,
    if password == "":
    secret_key = load_key(path)
    sorted(rows, key=itemgetter1)
    headers = {"Authorization": f"Bearer {token}"}
    url = f"postgres://{user}:{password}@{host}/db"
    mask = ~flags & ~0x0f
PASSWORD_FIELD = "password"
MAX_TOKENS=4096
TOKEN_URL=https://auth.test/oauth/token
PASSWORD_MIN_LENGTH=12
DB_PASSWORD=${DB_PASSWORD}
DB_PASSWORD_FILE=/run/secrets/db
API_KEY=your-api-key-here
API_KEY=
PWD=/srv/app
SSH_AUTH_SOCK=/tmp/ssh-XXabc123/agent.42
SORT_KEY=created_at
export TOKEN=$(cat token.txt)
password: ${{ secrets.DB_PASSWORD }}
password: "{{ vault_password }}"
secretName: tls-cert
  secret: Uint8Array;
  token: string;
const password = req.body.password;
{ key: "ArrowLeft", token: "keyword.control" }
"password": "Enter your password",
fetch(url, { credentials: "same-origin" })
<input type="password" name="password">
  --password PASSWORD   the password to use
  --token string        Bearer token for authentication
Use --password to set it, or --password-stdin.
Authorization: Bearer <token>
Authorization: Bearer $TOKEN
The password is incorrect.
error: invalid token: unexpected end of input
tests/test_auth.py::test_password_reset_token PASSED
tests/test_auth.py::test_login[password-too-short] FAILED
--- PASS: TestSecretRotation2 (0.00s)
PASS src/token.test.ts
# pass 12
pass: 120, fail: 0
commit 3f2a9c1e77aa4b0c9d115e6f7a8b9c0d1e2f3a4b
sha256:9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08
password_hash = "5f4dcc3b5aa765d61d8327deb882cf99"
"integrity": "sha512-z4PhNX7vuL3xVChQ1m2AB9Yg5AULVxXcg/SpIdNs6c5H0NE8XYXysP+DGNKHfuwvY7kxvUdBeoGlODJ6+SfaPg=="
cache_key: 9f86d081884c7d659a2feaa0c55ad015
https://docs.test/search?key=name&token=next
http://localhost:8080/users/@me
git reset HEAD~2 && mkdir -p build && docker run -p 80:80 -u 1000:1000 app
mysql -u root -p app
Set-Cookie: theme=dark; Path=/settings
from .oauth2 import OAuth2PasswordBearer, OAuth2PasswordRequestForm
tokens = {'commentsandwhitespace': []}
<string name="password_hint">Your password</string>
fields = ("password", "address2")
docker run -u app -p 8080:80/tcp nginx
The password is base64-encoded
SMTP_PASSWORD=
SMTP_PORT2=2525
""".splitlines()


def _text(chance: random.Random, letters: str, length: int) -> str:
    return "".join(chance.choices(letters, k=length))


def _word(chance: random.Random) -> str:
    return "".join(chance.choice("bdfglmnrvz") + chance.choice("aeiou") for _ in range(5))


_ALPHANUMERIC = string.ascii_letters + string.digits
_MAKERS: dict[str, Callable[[random.Random], str]] = {
    "w": _word,
    "u": _word,
    "d": lambda chance: f"{_word(chance).title()}{chance.randrange(10, 9999)}",
    "p": lambda chance: _word(chance) + chance.choice("!#%^*@$") + _text(chance, _ALPHANUMERIC, 5) + "7",
    "k": lambda chance: _text(chance, _ALPHANUMERIC, 32),
    "h": lambda chance: chance.randbytes(20).hex(),
    "b": lambda chance: base64.b64encode(chance.randbytes(32)).decode(),
    "i": lambda chance: str(uuid.UUID(bytes=chance.randbytes(16))),
}


def printed(seed: int = 0) -> list[tuple[str, list[str]]]:
    """Return each output with the secrets in it."""
    chance = random.Random(seed)

    def filled(template: str) -> tuple[str, list[str]]:
        name, secrets = _word(chance), []

        def made(match: re.Match[str]) -> str:
            secrets.append(name if match[1] == "u" else _MAKERS[match[1]](chance))
            return secrets[-1]

        return re.sub("<([wudpkhbi])>", made, template), secrets

    frame = "-----{} RSA PRIVATE" + " KEY-----\n"
    key = frame.format("BEGIN") + base64.encodebytes(chance.randbytes(200)).decode() + frame.format("END")
    one_line, wrapped = base64.b64encode(key.encode()).decode(), base64.encodebytes(key.encode()).decode()
    dotenv = base64.b64encode(filled("PORT=1\nDB_PASS=<p>\n")[0].encode()).decode()
    token = "ghp" + "_" + _text(chance, _ALPHANUMERIC, 36)
    return [
        *map(filled, TEMPLATES),
        (f"tls.key: {one_line}", [one_line[60:]]),
        (wrapped.strip(), wrapped.split()[1:]),
        (f"config: {dotenv}", [dotenv]),
        (f"It is {token}", [token[4:]]),
    ]


def coloured(text: str, secrets: list[str]) -> str:
    """Return the text as `grep --color=always` prints it, with a match inside each secret."""
    for secret in set(secrets):
        text = text.replace(secret, f"{secret[:2]}\x1b[01;31m\x1b[K{secret[2:4]}\x1b[m\x1b[K{secret[4:]}")
    return text


WRAPPINGS: dict[str, Callable[[str, list[str]], str]] = {
    "plain": lambda text, _: f"$ run\n{text}\n$ exit",
    "json": lambda text, _: json.dumps({"output": text}),
    "json in json": lambda text, _: json.dumps({"log": json.dumps({"output": f"ok\n{text}\n"})}),
    "coloured": coloured,
    "coloured json": lambda text, secrets: json.dumps({"output": coloured(text, secrets)}),
    "url": lambda text, _: "log=" + quote(f"\n{text}\n", safe=""),
}


def survivors(secrets: list[str], text: str, length: int = 6) -> list[str]:
    """Return the secrets of which so many characters in a row are left, or all of a shorter one."""

    def pieces(whole: str, size: int) -> set[str]:
        return {whole[start : start + size] for start in range(len(whole) - size + 1)}

    text = re.sub(r"(?:\x1b|\\+u001b)\[[\d;]*[mK]", "", text)
    left = pieces(unquote(text), length) | pieces(text, length)
    return [each for each in secrets if each in text or not left.isdisjoint(pieces(each, length))]
