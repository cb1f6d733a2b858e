package web_test

import (
	"net/http"
	"net/url"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
)

func TestExpiredTokenIsToldSoOnEveryKindOfPage(t *testing.T) {
	t.Parallel()
	s := start(t)
	s.token("oncall", pb.Role_ROLE_OPERATOR)
	secret := must(pb.NewAccessClient(s.conn).CreateExpiringToken(s.admin,
		&pb.CreateExpiringTokenRequest{Name: "temp", Role: pb.Role_ROLE_OPERATOR, Lifetime: durationpb.New(time.Hour)})).GetSecret()
	session := []string{"Cookie", "retryledger_token=" + secret}
	form := s.get(thread, session...).want(http.StatusOK, "Post as temp").form("text", "half a thought")
	s.after(time.Hour)

	const told = "The access token expired at"
	s.post(thread, form, session...).want(http.StatusUnauthorized, told, "half a thought")
	s.get("/operations", session...).want(http.StatusUnauthorized, told)
	s.get(thread, session...).want(http.StatusOK, "no longer signed in", told, "Who retries")
	s.get(thread, "Authorization", "Bearer "+secret).want(http.StatusUnauthorized, told)
	s.post("/sign-in", url.Values{"token": {secret}}).want(http.StatusUnauthorized, told)
	equal(t, "replies", len(s.replies()), 0)
}
