package registry_test

import (
	"errors"
	"regexp"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/registry"
)

const minimal = `step: "shop/pay" sender: "orders" receiver: "payments" grpc: "shop.Payments/Pay" `

func normalize(t *testing.T, a *pb.Agreement) *pb.Agreement {
	t.Helper()
	got, err := registry.Normalize(a)
	if err != nil {
		t.Fatal(err)
	}
	return got
}

func wantMatch(t *testing.T, got, pattern string) {
	t.Helper()
	if !regexp.MustCompile(pattern).MatchString(got) {
		t.Errorf("want a match for %s in:\n%s", pattern, got)
	}
}

func TestNormalizeAgreesWithParseAndLeavesItsInputAlone(t *testing.T) {
	given := agreement(t, minimal+`revision: 7 retired: true author: "ops" created_at {seconds: 1}
		retry_on {names: "unavailable"} parent: "order" backoff {} keep_log {forever: false} repeatable {}`)
	before := proto.CloneOf(given)
	wantEqual(t, normalize(t, given), parse(t, stepFile(grpcStep+"retry_on: [UNAVAILABLE]; parent: shop/order"))[0])
	wantEqual(t, given, before)
}

func TestNormalizeRefusesMalformedMessages(t *testing.T) {
	newer := agreement(t, minimal)
	newer.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	notUTF8 := agreement(t, minimal)
	notUTF8.Note = "\xff"
	for want, a := range map[string]*pb.Agreement{
		`^the agreement is missing$`: nil,
		`(?s)^step: .*sender is required.*receiver is required.*binding is required[^\n]*$`: {},
		`^step shop/pay: owner: 9 is not known`:                                             agreement(t, minimal+"owner: 9"),
		`mode: -1 is not known`:                                                             agreement(t, minimal+"mode: -1"),
		`budget \(-1s\) must be at least 1ms$`:                                              agreement(t, minimal+"budget {seconds: -1}"),
		`cooldown \(-1ns\) must be at least 0s$`:                                            agreement(t, minimal+"cooldown {nanos: -1}"),
		`repeatable \(0s\) must be at least 1ms$`:                                           agreement(t, minimal+"repeatable {duration {}}"),
		`lease is not a valid duration$`:                                                    agreement(t, minimal+"lease {seconds: 1 nanos: -1}"),
		`keep_result must be at most 10 years[^\n]*$`:                                       agreement(t, minimal+"keep_result {seconds: 315576000000}"),
		`passive has 65 entries`:                                                            agreement(t, minimal+strings.Repeat(`passive: "a" `, 65)),
		`retry_on: "-3" is not a gRPC code`:                                                 agreement(t, minimal+`retry_on {names: "-3"}`),
		`a binding is required`:                                                             agreement(t, `step: "a/b" sender: "*" receiver: "r" function: false`),
		`^step "a\\nb": step: `:                                                             agreement(t, strings.Replace(minimal, "shop/pay", `a\nb`, 1)),
		`sets a field that this release does not know`:                                      newer,
		`note is not valid UTF-8`:                                                           notUTF8,
	} {
		t.Run(want, func(t *testing.T) {
			got, err := registry.Normalize(a)
			if _, ok := errors.AsType[registry.Problems](err); !ok || got != nil {
				t.Fatalf("got %v, %v; want only problems", got, err)
			}
			wantMatch(t, err.Error(), want)
		})
	}
}

func TestACallBelongsToOneStepOnly(t *testing.T) {
	const from, open = `sender: "a" receiver: "b" `, `sender: "*" receiver: "b" `
	for name, c := range map[string]struct {
		first, second string
		conflict      bool
	}{
		"same method":           {from + `grpc: "/s.S/M"`, `sender: "a" receiver: "c" grpc: "/s.S/M"`, true},
		"another sender":        {from + `grpc: "/s.S/M"`, `sender: "c" receiver: "b" grpc: "/s.S/M"`, false},
		"retired":               {from + `grpc: "/s.S/M" retired: true`, from + `grpc: "/s.S/M"`, false},
		"renamed wildcard":      {from + `http: "POST /o/{id}"`, from + `http: "POST /o/{key}"`, true},
		"neither more specific": {from + `http: "POST /o/{id}"`, from + `http: "POST /{kind}/new"`, true},
		"more specific":         {from + `http: "POST /o/{id}"`, from + `http: "POST /o/new"`, false},
		"another host":          {from + `http: "POST x.example/o"`, from + `http: "POST y.example/o"`, false},
		"anyone, one receiver":  {open + `http: "POST /hook"`, open + `http: "POST /hook"`, true},
		"anyone, two receivers": {open + `http: "POST /hook"`, `sender: "*" receiver: "c" http: "POST /hook"`, false},
		"two functions":         {open + `function: true`, open + `function: true`, false},
	} {
		t.Run(name, func(t *testing.T) {
			err := registry.Conflicts([]*pb.Agreement{
				agreement(t, `step: "w/other" http: "GET /other" `+from), nil,
				agreement(t, `step: "w/first" `+c.first), agreement(t, `step: "w/second" `+c.second),
			})
			if (err != nil) != c.conflict {
				t.Fatalf("got %v, want a conflict: %t", err, c.conflict)
			}
			if c.conflict {
				wantMatch(t, err.Error(), `^step w/second: .* step w/first\b.*$`)
			}
		})
	}
}

func TestStepNamesHaveTwoPlainParts(t *testing.T) {
	long := strings.Repeat("x", 64)
	for step, valid := range map[string]bool{
		"Shop_1.eu/pay-now": true, long + "/" + long: true, long + "x/a": false,
		"": false, "pay": false, "shop/": false, "/pay": false, "a/b/c": false, "a/*": false, "a/é": false, "../a": false,
	} {
		if err := registry.CheckStep(step); (err == nil) != valid {
			t.Errorf("CheckStep(%q) = %v", step, err)
		}
	}
	wantEqual(t, registry.Workflow("shop/pay"), "shop")
}
