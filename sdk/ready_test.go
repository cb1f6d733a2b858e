package sdk_test

import (
	"context"
	"log/slog"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"

	pb "github.com/retryledger/retryledger/gen/retryledger/v1"
	"github.com/retryledger/retryledger/sdk"
)

// rotating is an access token that can be replaced while it is in use.
type rotating struct {
	atomic.Pointer[pb.CreateTokenResponse]
}

func (r *rotating) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	if secret := r.Load().GetSecret(); secret != "" {
		return map[string]string{"authorization": "Bearer " + secret}, nil
	}
	return map[string]string{}, nil
}

func (*rotating) RequireTransportSecurity() bool { return false }

// lines passes on each line of a log.
type lines chan string

func (l lines) Write(p []byte) (int, error) {
	l <- string(p)
	return len(p), nil
}

func TestReplicaWhoseTokenIsRevokedStopsObservingUntilItHasAnother(t *testing.T) {
	for _, service := range []string{"payments", "orders"} {
		t.Run(service, func(t *testing.T) {
			w := newWorld(t, "mode: observe")
			var operator, token rotating
			access := pb.NewAccessClient(w.conn(w.Addr(), grpc.WithPerRPCCredentials(&operator)))
			create := func(name string, role pb.Role) *pb.CreateTokenResponse {
				created, err := access.CreateToken(t.Context(), &pb.CreateTokenRequest{Name: name, Role: role})
				if err != nil {
					t.Fatal(err)
				}
				return created
			}
			operator.Store(create("root", pb.Role_ROLE_OPERATOR))
			token.Store(create(service, pb.Role_ROLE_SERVICE))
			log := make(lines, 10)
			rl := w.Client(service, sdk.WithDialOptions(grpc.WithPerRPCCredentials(&token)), sdk.WithLogger(slog.New(slog.NewTextHandler(log, nil))))
			client := w.dial(w.receive(nil, w.charge), rl.DialOptions()...)
			if service == "payments" {
				client = w.dial(w.receive(rl, w.charge))
			}
			w.wantReply("ch_1")(w.withKey(client, "a"))

			if _, err := access.RevokeToken(t.Context(), &pb.RevokeTokenRequest{Id: token.Load().GetToken().GetId()}); err != nil {
				t.Fatal(err)
			}
			if line := <-log; !strings.Contains(line, "ERROR") || !strings.Contains(line, "was revoked") {
				t.Errorf("the log says %q", line)
			}
			if err := rl.Ready(); sdk.Reason(err) != pb.Reason_REASON_UNAUTHENTICATED {
				t.Errorf("Ready gives %v", err)
			}
			_ = w.wantError(sdk.Uncertain, pb.Reason_REASON_UNAUTHENTICATED)(w.withKey(client, "a"))

			token.Store(create(service, pb.Role_ROLE_SERVICE))
			if line := <-log; !strings.Contains(line, "token again") || rl.Ready() != nil {
				t.Errorf("the log says %q, and Ready gives %v", line, rl.Ready())
			}
			w.wantReply("ch_2")(w.withKey(client, "b"))
		})
	}
}

func TestReplicaThatCannotReachTheLedgerStaysReadyAndObserves(t *testing.T) {
	w := newWorld(t, "mode: observe")
	var down atomic.Bool
	var streams atomic.Int32
	failed := make(chan struct{})
	rl := w.Client("payments", ledgerDown(&down), sdk.WithDialOptions(grpc.WithStreamInterceptor(
		func(ctx context.Context, desc *grpc.StreamDesc, cc *grpc.ClientConn, method string, open grpc.Streamer, opts ...grpc.CallOption) (grpc.ClientStream, error) {
			switch streams.Add(1) {
			case 1: // Dial's own
				return open(ctx, desc, cc, method, opts...)
			case 3:
				close(failed)
			}
			return nil, errUnavailable
		})))
	down.Store(true)
	<-failed
	if err := rl.Ready(); err != nil {
		t.Error(err)
	}
	w.wantReply("ch_1")(w.withKey(w.dial(w.receive(rl, w.charge)), "a"))
}
