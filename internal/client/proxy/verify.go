package proxy

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/internal/client/guard"
	"github.com/retryledger/retryledger/internal/client/httpwire"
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
	Outcome string `json:"outcome"`
	Reply   *struct {
		Status int    `json:"status"`
		Body   string `json:"body"`
	} `json:"reply"`
}

// claims reports whether this proxy, and not another part of its service, claims for a step.
func (p *Proxy) claims(a *pb.Agreement) bool {
	_, target, isHTTP := strings.Cut(a.GetHttp(), " ")
	host, _, _ := strings.Cut(target, "/")
	elsewhere := p.config.Outgoing && host != "" && !strings.EqualFold(strings.Trim(host, "[]"), p.config.Upstream.Hostname())
	return isHTTP && a.GetExternal() == p.config.Outgoing && !elsewhere
}

// look asks the verify URL what became of an operation.
func (p *Proxy) look(ctx context.Context, op *pb.Operation) (guard.Verdict, error) {
	key := op.GetKey()
	q := question{
		Step: key.GetStep(), Scope: key.GetScope(), ID: key.GetId(), Attempt: protocol.AttemptInDoubt(op),
		Key: key.GetId(), References: map[string]string{},
	}
	if p.config.Outgoing {
		q.Key = protocol.ProviderKey(op)
	}
	for _, ref := range op.GetReferences() {
		q.References[ref.GetName()] = ref.GetValue()
	}
	found, err := p.ask(ctx, q)
	if failed, ok := errors.AsType[*url.Error](err); ok {
		err = failed.Err // The URL may hold a secret.
	}
	if err != nil {
		return guard.Verdict{}, fmt.Errorf("the verify URL: %w", err)
	}
	return found.verdict()
}

func (p *Proxy) ask(ctx context.Context, q question) (found answer, err error) {
	body, err := json.Marshal(q)
	if err != nil {
		return found, err
	}
	req, err := http.NewRequestWithContext(ctx, http.MethodPost, p.config.VerifyURL.String(), bytes.NewReader(body))
	if err != nil {
		return found, err
	}
	req.Header.Set("Content-Type", "application/json")
	client := http.Client{Transport: p.upstream.Transport, CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }}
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

func (a answer) verdict() (guard.Verdict, error) {
	verdict := guard.Verdict{Why: "found by the proxy's verify URL"}
	// A reply whose status says otherwise than its outcome casts doubt on both.
	least, most := http.StatusBadRequest, 599
	switch a.Outcome {
	case "completed":
		verdict.Kind, least, most = pb.VerdictKind_VERDICT_KIND_COMPLETED, http.StatusOK, 399
	case "failed":
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_FAILED
	case "not_applied":
		verdict.Kind = pb.VerdictKind_VERDICT_KIND_NOT_APPLIED
	case "uncertain":
		return guard.Verdict{}, nil
	default:
		return guard.Verdict{}, fmt.Errorf("the verify URL gave the outcome %.40q, not completed, failed, not_applied or uncertain", a.Outcome)
	}
	switch {
	case a.Reply == nil:
	case a.Reply.Status < least || a.Reply.Status > most:
		return guard.Verdict{}, fmt.Errorf("the verify URL gave %s with a reply of status %d, not %d to %d", a.Outcome, a.Reply.Status, least, most)
	case verdict.Kind != pb.VerdictKind_VERDICT_KIND_NOT_APPLIED:
		header, body := http.Header{}, []byte(a.Reply.Body)
		if json.Valid(body) {
			header.Set("Content-Type", "application/json")
		}
		verdict.Reply = func() *pb.Reply { return httpwire.Store(a.Reply.Status, header, body) }
	}
	return verdict, nil
}
