package web_test

import (
	"html"
	"maps"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/protocol/enum"
)

// offeredTo lists, for the method and path of every form, the visitors who are shown it.
var offeredTo = map[string]string{
	"POST " + thread:     "author operator",
	"POST /steps/pause":  "operator",
	"POST /steps/resume": "operator",
	"POST /operation":    "operator",
	"GET /operations":    "operator viewer",
	"GET /operation":     "operator viewer",
	"GET /audit":         "operator viewer",
	"GET /find":          "operator viewer",
	"POST /sign-in":      "author deployer expired none operator service viewer",
	"POST /sign-out":     "author deployer operator service viewer",
}

var (
	anyLink = regexp.MustCompile(`<a [^>]*href="(/[^"#]*)`)
	anyForm = regexp.MustCompile(`(?s)<form [^>]*>.*?</form>`)
)

// formsOf follows every link from the given pages, and returns the HTML of each form by its method and path.
// A link may ask for a sign-in, but must not lead a role to a page that it may not see.
func (s *site) formsOf(headers []string, paths ...string) map[string]page {
	forms, given := map[string]page{}, len(paths)
	for i := 0; i < len(paths); i++ {
		p := s.get(paths[i], headers...)
		if i >= given && p.status == http.StatusForbidden {
			s.t.Errorf("a link leads to %s, which is forbidden", p.path)
		}
		for _, link := range anyLink.FindAllStringSubmatch(p.html, -1) {
			if path := html.UnescapeString(link[1]); !slices.Contains(paths, path) && !strings.HasPrefix(path, "/sign-in") {
				paths = append(paths, path)
			}
		}
		for _, p.html = range anyForm.FindAllString(p.html, -1) {
			method := http.MethodGet
			if strings.Contains(p.html, `method="post"`) {
				method = http.MethodPost
			}
			forms[method+" "+p.find(`action="([^"?#]*)`)] = p
		}
	}
	return forms
}

func TestEveryFormIsOfferedToAndTakenFromExactlyItsRoles(t *testing.T) {
	t.Parallel()
	s := start(t)
	operation, registry := s.uncertain("order-1"), pb.NewRegistryClient(s.conn)
	must(registry.PauseStep(t.Context(), &pb.PauseStepRequest{Step: "shop/capture"}))
	s.token("first", pb.Role_ROLE_OPERATOR)
	expired := must(pb.NewAccessClient(s.conn).CreateExpiringToken(s.admin,
		&pb.CreateExpiringTokenRequest{Name: "temp", Role: pb.Role_ROLE_OPERATOR, Lifetime: durationpb.New(time.Second)}))
	s.after(time.Second)
	visitors := map[string][]string{"none": nil, "expired": cookie(&pb.CreateTokenResponse{Secret: expired.GetSecret()})}
	for _, role := range enum.Values[pb.Role]() {
		visitors[enum.Word(role)] = cookie(s.token("payments", role))
	}

	shown, forms := map[string][]string{}, map[string]page{}
	for _, visitor := range slices.Sorted(maps.Keys(visitors)) {
		for target, form := range s.formsOf(visitors[visitor], "/", "/sign-in", "/operations", "/audit", "/find?q=order-1", operation) {
			shown[target], forms[target] = append(shown[target], visitor), form
		}
	}
	for target, got := range shown {
		equal(t, target+" is offered to", strings.Join(got, " "), offeredTo[target])
	}
	equal(t, "forms", len(shown), len(offeredTo))

	// Each form that changes something is filled in, and sent by all who were not shown it.
	changes := func() int { return len(s.replies()) + len(s.verdicts("order-1")) }
	for _, target := range slices.Sorted(maps.Keys(forms)) {
		if !strings.HasPrefix(target, "POST") || strings.HasPrefix(target, "POST /sign-") {
			continue
		}
		form, before := forms[target], changes()
		action, filled := form.find(`action="([^"#]*)`), form.form()
		maps.Copy(filled, url.Values{"text": {"hello"}, "verdict": {"completed"}, "why": {"found it"}})
		for visitor, headers := range visitors {
			switch {
			case slices.Contains(shown[target], visitor):
			case visitor == "none":
				s.post(action, filled).want(http.StatusUnauthorized, "needs an access token")
			case visitor == "expired":
				s.post(action, filled, headers...).want(http.StatusUnauthorized, "expired at")
			default:
				s.post(action, filled, headers...).want(http.StatusForbidden, "role "+visitor+" may not")
			}
		}
		equal(t, "changes after "+target+" was refused", changes(), before)
		s.post(action, filled, visitors[shown[target][0]]...).want(http.StatusSeeOther)
		equal(t, "changes after "+target+" was taken", changes(), before+1)
	}
}
