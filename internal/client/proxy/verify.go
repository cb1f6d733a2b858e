package proxy

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/grpcwire"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
	"github.com/retryledger/retryledger/internal/client/proxy/schema"
	"github.com/retryledger/retryledger/internal/protocol"
)

// maxAnswer leaves room for the largest reply that can be stored, with every byte escaped.
const maxAnswer = 8 << 20

// question is what the verify URL is sent.
type question struct {
	Step    string `json:"step"`
	Scope   string `json:"scope"`
	ID      string `json:"id"`
	Attempt uint32 `json:"attempt"`
	// Key is the idempotency key that the upstream got.
	Key string `json:"key"`
	// References has the latest value of each name.
	References map[string]string `json:"references"`
}

// answer is what the verify URL found.
type answer struct {
	Outcome string      `json:"outcome"`
	Reply   *foundReply `json:"reply"`
}

type foundReply struct {
	Status int    `json:"status"`
	Body   string `json:"body"`
}

// verifier asks the verify URL.
type verifier struct {
	config    Config
	transport http.RoundTripper
	// completed and failed are the least and the most status of a reply with that outcome.
	completed, failed [2]int
	store             func(foundReply) (*pb.Reply, error)
}

// claims reports whether this proxy, and not another part of its service, claims for a step.
func (p *Proxy) claims(a *pb.Agreement) bool {
	_, target, isHTTP := strings.Cut(a.GetHttp(), " ")
	host, _, _ := strings.Cut(target, "/")
	elsewhere := p.config.Outgoing && host != "" && !strings.EqualFold(strings.Trim(host, "[]"), p.config.Upstream.Hostname())
	return isHTTP && a.GetExternal() == p.config.Outgoing && !elsewhere
}

func (p *Proxy) look(ctx context.Context, op *pb.Operation) (guard.Verdict, error) {
	store := func(found foundReply) (*pb.Reply, error) {
		header, body := http.Header{}, []byte(found.Body)
		if json.Valid(body) {
			header.Set("Content-Type", "application/json")
		}
		return httpwire.Store(found.Status, header, body), nil
	}
	return verifier{config: p.config, transport: p.upstream.Transport, completed: [2]int{200, 399}, failed: [2]int{400, 599}, store: store}.look(ctx, op)
}

func (p *GRPC) claims(a *pb.Agreement) bool {
	return a.GetGrpc() != "" && a.GetExternal() == p.config.Outgoing
}

func (p *GRPC) look(ctx context.Context, op *pb.Operation) (guard.Verdict, error) {
	store := func(found foundReply) (*pb.Reply, error) {
		if found.Status != int(codes.OK) {
			return grpcwire.ErrorReply(status.Error(codes.Code(found.Status), found.Body)), nil
		}
		a, err := p.guard.AgreementOf(ctx, op)
		if err != nil {
			return nil, err
		}
		types, err := schema.Find(ctx, p.schemas, a.GetGrpc())
		if err != nil {
			return nil, fmt.Errorf("%s: %w", a.GetGrpc(), err)
		}
		message := types.Reply.New().Interface()
		if protojson.Unmarshal([]byte(cmp.Or(found.Body, "{}")), message) != nil {
			// The decoder's own error would quote the reply.
			return nil, fmt.Errorf("the verify URL gave a body that is not the JSON of a %s", proto.MessageName(message))
		}
		return grpcwire.MessageReply(message), nil
	}
	return verifier{config: p.config, transport: p.verifying, failed: [2]int{1, int(codes.Unauthenticated)}, store: store}.look(ctx, op)
}

// look asks what became of an operation.
func (v verifier) look(ctx context.Context, op *pb.Operation) (guard.Verdict, error) {
	key := op.GetKey()
	q := question{
		Step: key.GetStep(), Scope: key.GetScope(), ID: key.GetId(), Attempt: protocol.AttemptInDoubt(op),
		Key: key.GetId(), References: map[string]string{},
	}
	if v.config.Outgoing {
		q.Key = protocol.ProviderKey(op)
	}
	for _, ref := range op.GetReferences() {
		q.References[ref.GetName()] = ref.GetValue()
	}
	found, err := v.ask(ctx, q)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err // The URL may hold a secret.
	}
	if err != nil {
		return guard.Verdict{}, fmt.Errorf("the verify URL: %w", err)
	}
	return v.verdict(found)
}

func (v verifier) ask(ctx context.Context, q question) (found answer, err error) {
	body, err := json.Marshal(q)
	if err != nil {
		return found, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, v.config.VerifyURL.String(), bytes.NewReader(body))
	if err != nil {
		return found, err
	}
	req.Header.Set("Content-Type", "application/json")
	client := http.Client{Transport: v.transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
	resp, err := client.Do(req)
	if err != nil {
		return found, err
	}
	defer resp.Body.Close()
	if resp.StatusCode != http.StatusOK {
		return found, fmt.Errorf("it answered %d, not 200", resp.StatusCode)
	}
	if body, err = io.ReadAll(http.MaxBytesReader(nil, resp.Body, maxAnswer)); err != nil {
		return found, fmt.Errorf("read its answer: %w", err)
	}
	if err := json.Unmarshal(body, &found); err != nil {
		return found, fmt.Errorf("its answer is not the JSON of a verdict: %w", err)
	}
	return found, nil
}

func (v verifier) verdict(a answer) (guard.Verdict, error) {
	verdict := guard.Verdict{Why: "found by the proxy's verify URL"}
	// A reply whose status says otherwise than its outcome casts doubt on both.
	statuses := v.failed
	switch a.Outcome {
	case "completed":
		verdict.Kind, statuses = pb.VerdictKind_VERDICT_KIND_COMPLETED, v.completed
	case "failed":
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_FAILED
	case "not_applied":
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_NOT_APPLIED
	case "uncertain":
		return guard.Verdict{}, nil
	default:
		return guard.Verdict{}, fmt.Errorf("the verify URL gave the outcome %.40q, not completed, failed, not_applied or uncertain", a.Outcome)
	}
	switch least, most := statuses[0], statuses[1]; {
	case a.Reply == nil:
	case a.Reply.Status < least || a.Reply.Status > most:
		return guard.Verdict{}, fmt.Errorf("the verify URL gave %s with a reply of status %d, not %d to %d", a.Outcome, a.Reply.Status, least, most)
	case verdict.Kind != pb.VerdictKind_VERDICT_KIND_NOT_APPLIED:
		reply, err := v.store(*a.Reply)
		if err != nil {
			return guard.Verdict{}, err
		}
		verdict.Reply = func() *pb.Reply { return reply }
	}
	return verdict, nil
}
