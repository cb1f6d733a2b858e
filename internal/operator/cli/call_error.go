package cli

import (
	"errors"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// callError is a failed call, in words for a person.
type callError struct {
	status *status.Status
	words  string
}

func (e callError) Error() string { return e.words }

func (e callError) GRPCStatus() *status.Status { return e.status }

// describe words a failed call, with what to try next.
func (f *clientFlags) describe(st *status.Status) string {
	switch st.Code() {
	case codes.Unavailable:
		if !strings.HasPrefix(st.Message(), "connection error") {
			return fmt.Sprintf("the server at %s is unavailable: %s", f.address(), st.Message())
		}
		cause := strings.Trim(strings.TrimPrefix(st.Message(), "connection error: desc = "), `"`)
		hint := "Is `retryledger serve` running there? Name another server with --server or RETRYLEDGER_SERVER."
		switch {
		case strings.Contains(cause, "certificate is valid for"), strings.Contains(cause, "wanted to match"), strings.Contains(cause, "IP SANs"):
			hint = "Give --server the host name that the server's certificate has."
		case strings.Contains(cause, "handshake"):
			hint = "Check that the server uses TLS, and that --tls-ca names the authority that signed its certificate."
		case strings.Contains(cause, "preface"):
			hint = "Check that this is the gRPC port, and whether the server needs --tls or a client certificate."
		}
		return fmt.Sprintf("cannot reach the server at %s (%s)\n%s", f.address(), strings.TrimPrefix(cause, "transport: "), hint)
	case codes.DeadlineExceeded:
		return fmt.Sprintf("the server at %s did not answer within %s (--timeout)", f.address(), f.timeout)
	case codes.Canceled:
		return "interrupted"
	case codes.Unauthenticated:
		return st.Message() + "\nGive a token with --token-file, --token or RETRYLEDGER_TOKEN."
	case codes.Unimplemented:
		return fmt.Sprintf("the server at %s is an older release, or not retryledger: %s", f.address(), st.Message())
	default:
		return st.Message()
	}
}

// statusMessage is the message of the status in err, without all that wraps it.
func statusMessage(err error) string {
	var refusal interface{ GRPCStatus() *status.Status }
	if errors.As(err, &refusal) {
		return refusal.GRPCStatus().Message()
	}
	return err.Error()
}

// accessDenied says that a call was refused for its token, and so did nothing.
func accessDenied(err error) bool {
	code := status.Code(err)
	return code == codes.PermissionDenied || code == codes.Unauthenticated
}
