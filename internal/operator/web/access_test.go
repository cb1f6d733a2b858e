package web_test

import (
	"net/http"
	"net/url"
	"strings"
	"testing"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestEachRoleGetsItsPagesAndSignsInItsOwnName(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation := s.uncertain("order-1")
	verdict := s.get(operation).form("verdict", "completed", "why", "found it", "by", "forged")
	operator := cookie(s.token("oncall", pb.Role_ROLE_OPERATOR))
	for _, visitor := range []struct {
		headers       []string
		post, operate int
	}{
		{nil, http.StatusUnauthorized, http.StatusUnauthorized},
		{cookie(s.token("payments", pb.Role_ROLE_SERVICE)), http.StatusForbidden, http.StatusForbidden},
		{cookie(s.token("writer", pb.Role_ROLE_AUTHOR)), http.StatusSeeOther, http.StatusForbidden},
	} {
		s.get("/", visitor.headers...).want(http.StatusOK, "bank retries").lacks(`href="/operations"`)
		s.get(thread+"/export?format=html", visitor.headers...).want(http.StatusOK, "Who retries")
		read := s.get(thread, visitor.headers...).want(http.StatusOK, "Who retries")
		equal(t, "the form is offered", strings.Contains(read.html, `name="text"`), visitor.post == http.StatusSeeOther)
		s.post(thread, url.Values{"text": {"hello"}, "author": {"forged"}}, visitor.headers...).want(visitor.post)
		for _, path := range []string{"/operations", operation, "/audit"} {
			s.get(path, visitor.headers...).want(visitor.operate).lacks("UNCERTAIN")
		}
		s.post(operation, verdict, visitor.headers...).want(visitor.operate, "found it")
	}
	equal(t, "replies", len(s.replies()), 1)
	equal(t, "the author", s.replies()[0].GetAuthor(), "writer")
	equal(t, "verdicts", len(s.verdicts("order-1")), 0)

	s.get("/operations", operator...).want(http.StatusOK, "order-1")
	s.get("/audit", operator...).want(http.StatusOK)
	s.post(operation, verdict, operator...).want(http.StatusSeeOther)
	equal(t, "who ruled", s.verdicts("order-1")[0].GetBy(), "oncall")
}

func TestSignInSetsAGuardedCookieAndStaysOnThisSite(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.get("/sign-in").want(http.StatusOK, "no access tokens")
	secret := s.token("oncall", pb.Role_ROLE_OPERATOR).GetSecret()
	door := s.get("/audit?since=7d").want(http.StatusUnauthorized, "needs an access token")
	wrong := s.post("/sign-in", door.form("token", "rlt_wrong")).want(http.StatusUnauthorized, "not known").lacks("rlt_wrong")
	equal(t, "cookies for a wrong token", len(wrong.cookies), 0)
	s.post("/sign-in", door.form("token", " ")).want(http.StatusBadRequest, "Paste")

	in := s.post("/sign-in", wrong.form("token", " "+secret+"\n")).want(http.StatusSeeOther)
	equal(t, "where it leads", in.header.Get("Location"), "/audit?since=7d")
	equal(t, "the cookie", in.header.Get("Set-Cookie"), "retryledger_token="+secret+"; Path=/; HttpOnly; SameSite=Lax")
	proxied := s.post("/sign-in", door.form("token", secret), "Host", "ledger.example", "Origin", "https://ledger.example")
	equal(t, "Secure behind a proxy", proxied.want(http.StatusSeeOther).cookies[0].Secure, true)
	for _, next := range []string{"//other.example", `/\other.example`, "https://other.example", "/\t/other.example", "other"} {
		equal(t, next, s.post("/sign-in", door.form("token", secret, "next", next)).header.Get("Location"), "/")
	}
	out := s.post("/sign-out", nil, "Cookie", "retryledger_token="+secret).want(http.StatusOK, "signed out")
	equal(t, "the cookie's age after signing out", out.cookies[0].MaxAge, -1)
}

func TestRevokedTokenEndsTheSignInButLosesNoText(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.token("oncall", pb.Role_ROLE_OPERATOR)
	token := s.token("former", pb.Role_ROLE_OPERATOR)
	form := s.get(thread, cookie(token)...).want(http.StatusOK, "Post as former").lacks(token.GetSecret()).form("text", hostile)
	must(pb.NewAccessClient(s.conn).RevokeToken(s.admin, &pb.RevokeTokenRequest{Id: token.GetToken().GetId()}))

	s.post(thread, form, cookie(token)...).want(http.StatusUnauthorized, "revoked", hostile)
	s.get("/operations", cookie(token)...).want(http.StatusUnauthorized, "revoked")
	read := s.get(thread, cookie(token)...).want(http.StatusOK, "Sign in").lacks("former")
	equal(t, "the cookie's age", read.cookies[0].MaxAge, -1)
	equal(t, "replies", len(s.replies()), 0)
}

func TestFormsRefuseOtherSitesAndOversizedBodies(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation := s.uncertain("order-1")
	form := s.get(operation).form("verdict", "completed", "why", "planted", "by", "a", "author", "a", "text", "planted")
	for _, path := range []string{thread, operation, "/sign-in", "/sign-out"} {
		for _, headers := range [][]string{{"Sec-Fetch-Site", "cross-site"}, {"Sec-Fetch-Site", "same-site"}, {"Origin", "http://other.example"}, {"Origin", "null"}} {
			refused := s.post(path, form, headers...).want(http.StatusForbidden, "another site").lacks("planted")
			equal(t, "cookies", len(refused.cookies), 0)
		}
		s.post(path, url.Values{"text": {strings.Repeat("a", 129<<10)}}).want(http.StatusRequestEntityTooLarge, "128 KiB")
	}
	equal(t, "writes", len(s.replies())+len(s.verdicts("order-1")), 0)
	s.post(thread, form, "Sec-Fetch-Site", "same-origin").want(http.StatusSeeOther)
}

func TestServerWithoutTokensAnswersToNoStrangersName(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.uncertain("order-1")
	for _, host := range []string{"rebound.example", "rebound.example:7412", "localhost.rebound.example", "127.0.0.1.rebound.example"} {
		s.get("/operations", "Host", host).want(http.StatusMisdirectedRequest, "make a token").lacks("order-1")
		s.post(thread, url.Values{"author": {"a"}, "text": {"b"}}, "Host", host, "Sec-Fetch-Site", "same-origin").want(http.StatusMisdirectedRequest)
		s.get("/healthz", "Host", host).want(http.StatusOK)
	}
	equal(t, "replies", len(s.replies()), 0)
	for _, host := range []string{"localhost", "LOCALHOST:7412", "127.0.0.1:7412", "[::1]:7412", "[::1]"} {
		s.get("/operations", "Host", host).want(http.StatusOK, "order-1")
	}
	s.token("oncall", pb.Role_ROLE_OPERATOR)
	s.get("/", "Host", "ledger.example").want(http.StatusOK)
}
